"""The built-in layers, outermost first: trace, recovery, metrics, log, endings, controlled.

Each takes the rest of the chain, and returns a function that runs a job through itself and the rest.
"""
