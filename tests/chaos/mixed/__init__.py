"""The operations of `tests/lifecycle`, at random, against real workers in a storm.

The storm has a third as many faults as the main one, and the restore. Queues keep their jobs for 6 to 22 s,
so jobs are pruned all the while.
"""
