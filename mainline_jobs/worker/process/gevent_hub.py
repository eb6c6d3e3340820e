"""What a worker must do for itself under gevent, where all of its jobs share one real thread."""

import sys
import traceback
from collections.abc import Callable

from gevent.monkey import get_original

from mainline_jobs.execution.claim import Claim
from mainline_jobs.execution.executor import Executor
from mainline_jobs.worker.process.worker import Worker


def watch(worker: Worker, on_stuck: Callable[[Claim], object]) -> None:
    """Start a real thread that calls `on_stuck` when a stuck job holds the hub."""
    sleep = get_original("time", "sleep")
    hub_thread = get_original("_thread", "get_ident")()
    allowance = worker.app.timings.stuck.total_seconds()

    def look() -> None:
        suspect = None
        while True:
            sleep(0.5)
            # The watchdog cannot run while the hub is held, so go by the clock alone.
            overdue = [one for group in worker.groups for one in group.running() if one.overdue() > allowance]
            # Jobs that wait for the hub run over their limits too, through no fault of their own.
            holder = _job_on(hub_thread) if overdue else None
            if holder is not None and holder is suspect:
                on_stuck(holder)
            suspect = holder if holder in overdue else None

    get_original("_thread", "start_new_thread")(look, ())


def _job_on(thread: int) -> Claim | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread]))
    return next((f.f_locals["claim"] for f in frames if f.f_code is Executor.run.__code__), None)
