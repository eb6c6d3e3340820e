"""A claimed job: the message that Dramatiq's middleware sees, and what they decide about it."""

from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING, Any

import dramatiq

from mainline_jobs.broker import encoding
from mainline_jobs.broker.messages import assemble
from mainline_jobs.model import MAX_ERROR_BYTES, Done, Ending, Failure, NewJob, Outcome
from mainline_jobs.store.claims import Claimed
from mainline_middleware import Job

if TYPE_CHECKING:
    from mainline_jobs.broker.consumer import Consumer

# Set while a job's after hooks run. What they send or store then joins its outcome, and commits with it.
settling: "ContextVar[Claim | None]" = ContextVar("mainline_settling", default=None)


class Claim(dramatiq.MessageProxy):
    # Defaults on the class: most jobs never set them.
    job: Job | None = None
    failed = False
    settled = False
    started: float | None = None
    followers: tuple[NewJob, ...] = ()
    barrier: tuple[str, list[NewJob]] | None = None
    result: tuple[str, float] | None = None
    rerun: tuple[str, float] | None = None  # The message to run again, and the delay in seconds.
    error: BaseException | None = None  # What the job raised.
    fault: BaseException | None = None  # What kept a hook from doing its part of the outcome.
    _exception: BaseException | None = None
    _fields: Any = None
    _interrupt: Callable[[Job], None] | None = None

    def __init__(self, consumer: "Consumer", row: Claimed, number: int, clock: float) -> None:
        """`clock` turns the database's epoch seconds into `perf_counter` values."""
        self.consumer = consumer
        self.row = row
        self.number = number
        self.clock = clock

    def open(self) -> None:
        """Decode the message. The row has the last word on what operators and retries change."""
        id, kind, _, _, scheduled, ready, attempt, _, text = self.row
        fields = encoding.decode(text)
        args, kwargs, options = fields["args"], fields["kwargs"], fields["options"]
        if not (isinstance(args, list | tuple) and isinstance(kwargs, dict) and isinstance(options, dict)):
            raise ValueError("its args, kwargs or options have the wrong type")
        if options or attempt > 1:
            options.pop("eta", None)
            if attempt > 1:
                options["retries"] = attempt - 1
        made = fields["message_timestamp"]
        self._message = assemble(self.consumer.queue, kind, tuple(args), kwargs, options, id, made)
        self.job = Job(self, attempt, scheduled, ready + self.clock)
        if self._interrupt is not None:
            self._interrupt(self.job)

    @property  # type: ignore[override, unused-ignore]
    def _message(self) -> Any:
        return self._fields

    @_message.setter
    def _message(self, message: dramatiq.Message[Any]) -> None:
        # Copied, because each hook reads these and the proxy's __getattr__ is slow.
        self._fields = message
        vars(self).update(vars(message))

    def asdict(self) -> dict[str, Any]:
        """With the arguments as they were sent: the job may have changed them in place."""
        sent = encoding.decode(self.row[8])
        return {**vars(self._fields), "args": tuple(sent["args"]), "kwargs": sent["kwargs"]}

    def overdue(self) -> float:
        """For how many seconds the job has been running past its time limit."""
        job = self.job  # Read once: the dispatcher drops it as soon as the outcome is stored.
        return job.overdue() if job else 0.0

    def interrupt(self, how: Callable[[Job], None]) -> None:
        """Apply `Job.cancel` or `Job.shut_down`, now or as soon as the message is decoded."""
        self._interrupt = how
        if (job := self.job) is not None:
            how(job)

    def run_again(self, message: dramatiq.Message[Any] | dramatiq.MessageProxy, delay: float) -> None:
        if message is self or (message.args is self.args and message.kwargs is self.kwargs):
            fields = self.asdict()
        else:
            encoding.encode_message(dramatiq.Message(**message.asdict()))  # Within the limits, or refused.
            fields = message.asdict()
        fields["options"] = dict(message.options)
        if isinstance(trace := fields["options"].get("traceback"), str):
            fields["options"]["traceback"] = encoding.cut(trace, MAX_ERROR_BYTES)
        self.rerun = (encoding.encode(fields), delay)

    def outcome(self) -> Outcome | Done:
        ended = perf_counter()
        started = self.started or ended
        if not (self.failed or self.rerun or self.result or self.followers or self.barrier):
            return (self.row[0], self.number, started, ended)

        stopped = self.job and self.job.ending
        ending: Ending
        if self.failed:
            ending = "cancelled" if stopped == "cancelled" else "dead"
        elif self.rerun:
            ending = "retry" if self.error else "interrupted" if stopped == "shutdown" else "snoozed"
        else:
            ending = "done"
        message, delay = self.rerun or (None, 0.0)
        result, result_ttl = self.result if self.result and ending == "done" else (None, None)
        barrier, barrier_followers = self.barrier or (None, [])
        return Outcome(
            self.row[0],
            self.number,
            ending,
            started,
            ended,
            delay=delay,
            message=message,
            failure=self._failure() if ending in ("dead", "retry") else None,
            result=result,
            result_ttl=result_ttl,
            followers=self.followers,
            barrier=barrier,
            barrier_followers=barrier_followers,
        )

    def _failure(self) -> Failure:
        error = self.error or self.fault or self._exception
        if error is None:
            return Failure("Rejected", "A middleware failed the message.")
        failure = encoding.describe(error)
        if self.error and self.fault:
            fault = encoding.describe(self.fault)
            text = f"{failure.message} (then, while handling that: {fault.type}: {fault.message})"
            return Failure(failure.type, encoding.cut(text, 3800), failure.traceback)
        return failure

    def clear_exception(self) -> None:
        self._exception = self.error = self.fault = None

    def __str__(self) -> str:
        # Without the arguments, which Dramatiq's own worker would otherwise log.
        return f"{self.row[1]}[{self.row[0]}]"

    def __repr__(self) -> str:
        return f"<Claim {self}>"
