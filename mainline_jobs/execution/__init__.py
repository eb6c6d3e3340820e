"""One claimed job in, one outcome out. `executor.py` tells how a job ends."""
