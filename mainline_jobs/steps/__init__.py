"""The implementation of `mainline_jobs.step`. Start with `journal.py`, which has the rule for replays."""
