"""Benchmarks beside other job queues, and of this one alone. docs/performance.md gives the method."""
