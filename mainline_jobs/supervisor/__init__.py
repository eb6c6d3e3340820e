"""The small parent of a worker's processes, which replaces them and ends what they leave behind.

It imports only the standard library, so it shares no lock and little memory with the app.
"""
