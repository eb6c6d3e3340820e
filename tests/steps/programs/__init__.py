"""Generated jobs that check that a job cannot tell that it was replayed.

`generator` writes a program from a seed, in the vocabulary of `library`. `oracle` runs it in memory with no
replay. `driver` runs it on PostgreSQL, where `run` crashes it and compares each run with the oracle's.

    python -m tests.steps.programs --count 20000 --seed 1
"""
