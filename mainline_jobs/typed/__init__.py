"""Values that the encoder cannot write, stored as plain data and restored by a function's annotations.

A message records only which values to restore. It never names a class, so classes can be renamed and moved.
This package is imported only when the first such value is met, because pydantic is slow to load.
"""
