"""What is behind `mainline_jobs.step`: one run's journal of steps, and the thread that writes for a queue."""
