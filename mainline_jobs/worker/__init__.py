"""The engine: a group for each queue, which claims, runs and keeps up, and the process that holds them."""

from mainline_jobs.worker.process.worker import Worker

__all__ = ["Worker"]
