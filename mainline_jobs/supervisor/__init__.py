"""The small parent of a worker's processes, which replaces them and ends what they leave behind.

`mainline-jobs worker` replaces its own process with a bare interpreter that runs this package. That runs the
same command line again for each worker. It imports only the standard library, so it shares no lock and little
memory with the app. For the same reason, `mainline_jobs/__init__.py` and the command's modules import the
rest of the library only when it is used.
"""
