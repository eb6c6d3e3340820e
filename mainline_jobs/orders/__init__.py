"""The one rule for the dashboard's controls, and for the commands that ask before they act.

An order says how wide it reaches before it is given, acts only on what its operator was shown, and says
afterwards what it did, or that it did nothing.
"""
