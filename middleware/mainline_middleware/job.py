"""One attempt at a job, as the layers, the worker and the job itself see it."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from datetime import UTC, datetime, timedelta
from math import inf, isfinite
from time import perf_counter
from typing import Any, Literal

from dramatiq import MessageProxy
from dramatiq.middleware import Shutdown

from .errors import Cancelled
from .interrupts import Interruptible, watchdog
from .redaction import running


class Job(Interruptible):
    """`scheduled` is in epoch seconds; `ready` is the `perf_counter()` at which the job became ready.

    The underscored attributes belong to this package's layers.
    """

    __slots__ = (
        "_call",
        "_options",
        "_quiet",
        "_scheduled",
        "_span",
        "_started",
        "_token",
        "attempt",
        "cancelled",
        "ending",
        "id",
        "is_async",
        "kind",
        "message",
        "queue",
        "ready",
        "refusal",
        "review",
        "snooze",
        "tenant",
    )

    is_async: bool  # Whether its actor is an `async def`. It is set before any layer runs.
    _call: tuple[Any, ...]
    _token: "Token[Job | None]"

    def __init__(self, message: MessageProxy, attempt: int, scheduled: float, ready: float) -> None:
        self.id: str = message.message_id
        self.kind: str = message.actor_name
        self.queue: str = message.queue_name
        self.attempt = attempt
        self.message = message
        self.ready = ready
        self.cancelled = False
        # A broker sets this for a job that cannot be called, so that every layer sees it fail.
        self.refusal: Exception | None = None
        # A broker sets this to have the last word on the job's ending. It is given what the job raised, if
        # anything, and may raise something else.
        self.review: Callable[[BaseException | None], None] | None = None
        self.ending: Literal["snoozed", "cancelled", "interrupted"] | None = None
        self.snooze: timedelta | None = None  # The delay that a snoozed job asked for.
        self._options: dict[str, Any] = message.options
        tenant = self._options.get("tenant")
        self.tenant = None if tenant is None else str(tenant)
        self._quiet = False
        self._scheduled = scheduled
        self._started = False
        self._span: Any = None
        self._target = None
        self._interrupt = None
        self._delivery = None
        self._deadline = inf
        self._programs = ()

    @property
    def scheduled_at(self) -> datetime:
        return datetime.fromtimestamp(self._scheduled, UTC)

    def progress(self, done: float, total: float | None = None, note: str | None = None) -> None:
        """Say how far the job has got. It never blocks: a broker that keeps progress writes the latest."""
        try:
            usable = isfinite(done) and (total is None or isfinite(total))
        except (TypeError, OverflowError):
            usable = False
        if not usable or not (note is None or isinstance(note, str)):
            raise TypeError(
                f"progress takes two finite numbers and a text, not {(done, total, note)!r:.200}."
            )
        if report := getattr(self.message, "report_progress", None):
            report(done, total, note)

    def cancel(self) -> None:
        """Flag the job, and interrupt it when it next runs Python. If it has not started, it never will."""
        if not self.cancelled:
            self.cancelled = True
            self.interrupt(Cancelled)

    def shut_down(self) -> None:
        """Interrupt the job with `Shutdown`, so that it goes back to its queue."""
        self.interrupt(Shutdown)

    def shut_down_quietly(self) -> None:
        """The same, logged only at DEBUG: a line for each of thousands takes longer than they have to end."""
        self._quiet = True
        self.shut_down()

    @property
    def in_own_code(self) -> bool:
        """Whether the actor's function is running, which is when its time limit applies."""
        return self in watchdog.running

    def overdue(self) -> float:
        """For how many seconds the job has been running past its time limit."""
        return max(0.0, perf_counter() - max(self._deadline, getattr(self, "_last_deadline", 0.0)))

    def __repr__(self) -> str:
        return f"<Job {self.id} kind={self.kind} queue={self.queue} attempt={self.attempt}>"


Proceed = Callable[[Job], object]
Layer = Callable[[Job, Proceed], object]
AsyncProceed = Callable[[Job], Awaitable[object]]
AsyncLayer = Callable[[Job, AsyncProceed], Awaitable[object]]

current: ContextVar[Job | None] = running


def current_job() -> Job | Any:
    """The job that this thread, greenlet or task is running, or None outside one.

    The annotation has Any in place of None, so that a job's own code need not check for it.
    """
    return current.get()
