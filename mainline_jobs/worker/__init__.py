"""Running jobs: a group of threads for each queue, and the process that holds the groups."""

from mainline_jobs.worker.process import Worker

__all__ = ["Worker"]
