"""What is behind `mainline_jobs.step`. `journal.py` has the rule that keeps a replay exact."""
