"""The built-in layers, outermost first: trace, recovery, metrics, log, endings, controlled.

Each is a closure over the next one, which takes half the calls of `layer(job, proceed)`.
"""
