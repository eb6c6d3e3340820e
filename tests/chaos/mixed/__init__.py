"""The operations of `tests/lifecycle`, at random, against real workers in a storm."""
