"""Telling a job with steps that it has been cancelled.

It is told at its next unfinished step, where a replay can tell it again. Only if it reaches none for a while
is it interrupted, as any other job is at once.
"""

import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType

from mainline_jobs.steps.cleanup import is_in_finally
from mainline_middleware import Cancelled, Job

# For so many seconds a step that is running may finish, so that the job knows what there is to undo.
GRACE = 2.0


class Cancellation:
    def __init__(self, is_replaying: Callable[[], bool], job: Job) -> None:
        self._is_replaying = is_replaying
        self._job = job
        self._timer: threading.Timer | None = None
        self._known = False
        self.due = False  # The job has been cancelled, and has yet to be told.
        self.overdue_at = 0.0
        self.before_run = False  # It was cancelled before this run began.
        self.interrupted = False
        self.unreported = False  # It has been told, and the database does not know that yet.
        # For each blocking step that is running, its frame, and whether the job is handling an exception.
        self.running: list[tuple[FrameType, bool]] = []
        # An async job's sequencer sets this. It returns whether it will tell the job itself.
        self.delegate: Callable[[], bool] = bool

    def request(self) -> None:
        """An operator has cancelled the running job. A worker hears that at each heartbeat."""
        if not self._known:
            self._job.cancelled = True
            self._begin()

    def resume(self, told: bool) -> None:
        """The job was cancelled before this run."""
        if not (self._known or told):
            self.before_run = True
            self._begin()
        self._known = True

    def tell(self) -> None:
        """What the job does from here on is compensation, which may wait, fail and be retried."""
        self._known, self.due, self.unreported = True, False, True
        self._job.cancelled = False
        if self._job.interruption is Cancelled:
            self._job.carry_on()

    def landed(self) -> bool:
        """The job has been sent the interrupt, and reaches a step.

        Returns whether it was raised before that.
        """
        if raised := self._job.carry_on():
            self.tell()
        else:
            self.due = True
        return raised

    def close(self) -> None:
        self._known, self.due = True, False
        if self._timer is not None:
            self._timer.cancel()

    def _begin(self) -> None:
        self._known = self.due = True
        self.overdue_at = perf_counter() + GRACE
        self.delegate()
        self._wait()

    def _wait(self) -> None:
        self._timer = threading.Timer(GRACE, self._interrupt)
        self._timer.daemon = True
        self._timer.start()

    def _interrupt(self) -> None:
        if not self.due:
            return
        cleaning_up = any(handling or is_in_finally(frame) for frame, handling in list(self.running))
        # Short of its stored steps, the job would be outside the `try` that undoes them.
        if self._is_replaying() or self.delegate() or cleaning_up:
            self._wait()
        else:
            self.interrupted = self.unreported = self._job.cancelled = True
            self._job.interrupt(Cancelled)
