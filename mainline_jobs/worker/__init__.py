"""The worker: a process that has one group for each queue, which claims and runs that queue's jobs.

- group.py is one queue's threads and dispatcher.
- claiming/ decides which jobs to claim, and makes the round trips.
- services.py and upkeep/ are what the groups share: connections, heartbeats, polling and pruning.
- process/ is the boot, the signals, the link to the supervisor and the exit.
"""

from mainline_jobs.worker.process.worker import Worker

__all__ = ["Worker"]
