"""Telling a job with steps that it has been cancelled.

It is told at its next unfinished step, where a replay can tell it again. Only if it reaches none for a while
is it interrupted, as any other job is at once.
"""

import threading
from collections.abc import Callable
from time import perf_counter

from mainline_jobs.steps.cleanup import in_cleanup, job_frames
from mainline_middleware import Cancelled, Job

# For so many seconds a step that is running may finish. One that is interrupted may have had its effect, such
# as a charge, without the job's knowing that there is something to undo.
STEP_GRACE = 20.0
# And for so many, other code may reach a step.
GRACE = 2.0


class Cancellation:
    def __init__(self, is_replaying: Callable[[], bool], job: Job) -> None:
        self._is_replaying = is_replaying
        self._job = job
        self._timer: threading.Timer | None = None
        self._known = False
        self.due = False  # The job has been cancelled, and has yet to be told.
        self._since = 0.0
        self.in_step = False  # Whether a blocking step's function is running.
        self.before_run = False  # It was cancelled before this run began.
        self.interrupted = False
        self.unreported = False  # It has been told, and the database does not know that yet.
        # Whether the latest blocking step was reached in a handler, for code whose source is not at hand.
        self.handling = False
        # An async job's sequencer sets this. It returns whether it will tell the job itself.
        self.delegate: Callable[[], bool] = bool

    def request(self) -> None:
        """An operator has cancelled the running job. A worker hears that at each heartbeat."""
        if not self._known:
            self._job.cancelled = True
            self._begin()

    def resume(self, delivered: bool) -> None:
        """The job was cancelled before this run."""
        if not (self._known or delivered):
            self.before_run = True
            self._begin()
        self._known = True

    def overdue_at(self, *, in_step: bool) -> float:
        return self._since + (STEP_GRACE if in_step else GRACE)

    def deliver(self) -> None:
        """What the job does from here on is compensation, which may wait, fail and be retried."""
        self._known, self.due, self.unreported = True, False, True
        self._job.cancelled = False
        if self._job.interruption is Cancelled:
            self._job.carry_on()

    def resolve_interrupt(self) -> bool:
        """An interrupted job has reached a step. Returns whether the interrupt was raised before that."""
        if raised := self._job.carry_on():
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
        # Short of its stored steps, the job would be outside the `try` that undoes them.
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
