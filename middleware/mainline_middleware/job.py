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
    """One attempt at a job. `current_job()` returns it, and each layer is given it.

    The worker makes these; an app never does.

    Attributes:
        id: The job's id, which is its message's.
        kind: The actor's name.
        queue: The queue's name.
        attempt: The number of this attempt, from 1.
        tenant: The job's tenant as text, or None.
        cancelled: Whether someone has cancelled the job.
        is_async: Whether the actor is an `async def`.
        message: Dramatiq's message.
        ending: `"snoozed"`, `"cancelled"` or `"interrupted"` (by a shutdown) once the job has ended that way,
            and otherwise None. Middleware sees these endings in `after_skip_message`, with `message.failed`
            set so that no result is stored.
        snooze: The delay that a snoozed job asked for.
    """

    # The underscored attributes are shared with this package's layers.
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
        # `scheduled` is in epoch seconds, and `ready` is the `perf_counter()` at which the job became ready.
        self.id: str = message.message_id
        self.kind: str = message.actor_name
        self.queue: str = message.queue_name
        self.attempt = attempt
        self.message = message
        self.ready = ready
        self.cancelled = False
        # A broker sets this for a job that cannot be called. It is raised in place of the call, so that every
        # layer sees the job fail.
        self.refusal: Exception | None = None
        # A broker sets this to override how the job ends. It is called with what the job raised, or None, and
        # may raise something else.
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
        """When the job was due, in UTC."""
        return datetime.fromtimestamp(self._scheduled, UTC)

    def progress(self, done: float, total: float | None = None, note: str | None = None) -> None:
        """Report how far the job has got, for `show`, the dashboard and `broker.job`.

        It never blocks. The worker stores the latest report in the background, and other brokers ignore it.

        Args:
            done: How much is done.
            total: How much there is in all, if that is known.
            note: A short text to show beside the figures.

        Raises:
            TypeError: A number is not finite, or `note` is not text.
        """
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
        """Like `shut_down`, but logged only at DEBUG. Logging thousands of jobs would outlast the grace."""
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
"""The rest of the chain. A layer calls it to run the job, and it returns or raises what the job does."""
Layer = Callable[[Job, Proceed], object]
"""A function `layer(job, proceed)`, for `Chain.add_layer`."""
AsyncProceed = Callable[[Job], Awaitable[object]]
"""The rest of the chain, which an async layer awaits."""
AsyncLayer = Callable[[Job, AsyncProceed], Awaitable[object]]
"""An `async def layer(job, proceed)`, for `Chain.add_async_layer`."""

current: ContextVar[Job | None] = running


def current_job() -> Job | Any:
    """Return the `Job` that this thread, greenlet or task is running, or None outside a job.

    The annotation has `Any` in place of None, so that a job's own code need not check for it.
    """
    return current.get()
