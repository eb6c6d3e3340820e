"""Values that the encoder cannot write, stored as plain data and restored by a function's annotations.

What is stored says only which values to restore. Their classes come from the code that reads them. This
package is imported when the first such value is met, because pydantic is slow to load.
"""
