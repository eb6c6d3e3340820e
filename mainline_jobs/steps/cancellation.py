"""Delivering `Cancelled` to a job with steps.

The error is raised at the job's next unfinished step, because a replay can raise it at the same place. The
job is interrupted, as a job without steps would be, only if it reaches no step within a grace period.
"""

import threading
from collections.abc import Callable
from time import perf_counter

from mainline_jobs.steps.cleanup import in_cleanup, job_frames
from mainline_middleware import Cancelled, Job

# The seconds that a running step gets to finish. An interrupted step may already have had its effect, such as
# a charge, and the job would not know that there is something to undo.
STEP_GRACE = 20.0
# The seconds that code outside any step gets to reach one.
GRACE = 2.0


class Cancellation:
    """The state of one run's cancellation, and the timer that ends its grace period."""

    def __init__(self, is_replaying: Callable[[], bool], job: Job) -> None:
        self._is_replaying = is_replaying
        self._job = job
        self._timer: threading.Timer | None = None
        self._known = False
        self.due = False  # The job has been cancelled, and has yet to get Cancelled.
        self._since = 0.0
        self.in_step = False  # Whether a blocking step's function is running.
        self.before_run = False  # The job was cancelled before this run began.
        self.interrupted = False
        self.unreported = False  # The job has had Cancelled, and that is not stored yet.
        # Whether the latest blocking step was called while an exception was being handled. This finds
        # clean-up in code whose source `cleanup.py` cannot read.
        self.handling = False
        # An async job's sequencer sets this. It returns whether the sequencer will deliver Cancelled itself.
        self.delegate: Callable[[], bool] = bool

    def request(self) -> None:
        """Note that an operator has cancelled the running job. Each heartbeat calls this again."""
        if not self._known:
            self._job.cancelled = True
            self._begin()

    def resume(self, delivered: bool) -> None:
        """Note that the job was cancelled before this run. If `delivered`, a stored step has the error."""
        if not (self._known or delivered):
            self.before_run = True
            self._begin()
        self._known = True

    def overdue_at(self, *, in_step: bool) -> float:
        return self._since + (STEP_GRACE if in_step else GRACE)

    def deliver(self) -> None:
        """Note that the job is getting Cancelled. The rest is compensation, which may wait and be retried."""
        self._known, self.due, self.unreported = True, False, True
        self._job.cancelled = False
        if self._job.interruption is Cancelled:
            self._job.clear_interrupt()

    def resolve_interrupt(self) -> bool:
        """Clear the interrupt of a job that has reached a step. Returns whether it had been raised."""
        if raised := self._job.clear_interrupt():
            self.deliver()
        else:
            self.due = True
        return raised

    def close(self) -> None:
        self._known, self.due, self._is_replaying = True, False, bool
        if self._timer is not None:
            self._timer.cancel()

    def _begin(self) -> None:
        self._known = self.due = True
        self._since = perf_counter()
        self.delegate()
        self._wait()

    def _wait(self) -> None:
        self._timer = threading.Timer(GRACE, self._interrupt)
        self._timer.daemon = True
        self._timer.start()

    def _interrupt(self) -> None:
        if not self.due:
            return
        cleaning_up = self.handling or in_cleanup(job_frames(self._job.innermost_frame()))
        # Do not interrupt a replay, which may not yet be inside the `try` block that undoes its steps.
        if (
            self._is_replaying()
            or self.delegate()
            or cleaning_up
            or perf_counter() < self.overdue_at(in_step=self.in_step)
        ):
            self._wait()
        else:
            self.interrupted = self.unreported = self._job.cancelled = True
            self._job.interrupt(Cancelled)
