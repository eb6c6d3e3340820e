"""A claimed job, which is also the message that Dramatiq's middleware sees."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

from mainline_jobs import encoding
from mainline_jobs.dramatiq_internals import Proxy
from mainline_jobs.errors import StepError
from mainline_jobs.masking.run import RunMask
from mainline_jobs.model import NewJob, Outcome
from mainline_jobs.sending.messages import assemble
from mainline_jobs.steps import verdict
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.journals import Journals
from mainline_jobs.steps.progress import ProgressReporter
from mainline_jobs.store.claims import Claimed, TooCostly
from mainline_jobs.store.steps import Fence
from mainline_middleware import Job
from mainline_middleware.fibers import Fiber, off_loop


class MustNotRun(Exception):
    """Raised in place of calling the actor. The job dies with no retry, and its callbacks are sent."""


class WorkerCrashed(MustNotRun):
    """The job was running in three crashes."""


class CostTooHigh(MustNotRun):
    """The job costs more than its rate limit allows in a whole window."""


class Claim(Proxy):
    # What the actor is called with. The wrapped message keeps typed arguments as plain data.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    # Defaults on the class: most jobs never set them.
    job: Job | None = None
    started: float | None = None
    settled = False
    on_loop = False  # Whether it is an async job that holds no thread.
    fiber: Fiber | None = None  # What runs such a job.
    journals: Journals
    journal: Journal | None = None  # Once the job has used a step.
    progress: ProgressReporter | None = None
    closed = False
    hopeless = False  # Whether every later attempt would fail as this one has.
    _interrupt: Callable[[Job], None] | None = None

    # What happened to the job, and what middleware asked for. The executor makes an outcome of these.
    error: BaseException | None = None  # What the job raised, or what it was rejected with.
    fault: BaseException | None = None  # What kept a hook from doing its part of the outcome.
    rerun: tuple[str, float] | None = None  # The message to run again, and the delay in seconds.
    result: tuple[str, float] | None = None  # Encoded, and the seconds to keep it for.
    followers: tuple[NewJob, ...] = ()

    def __init__(
        self, row: Claimed, queue: str, number: int, clock: float, owner: "Callable[[Claim, Outcome], None]"
    ) -> None:
        """`clock` turns the database's epoch seconds into `perf_counter` values. `owner` stores outcomes."""
        self.row = row
        self.queue = queue
        self.number = number
        self.clock = clock
        self.owner = owner

    def open(self, kind: str | None = None) -> None:
        """Decode the message. The row has the last word on what operators and retries change.

        `kind` is this process's name for a kind that has several.
        """
        row = self.row
        fields = encoding.decode(row.message)
        args, kwargs, options = fields["args"], fields["kwargs"], fields["options"]
        if not (isinstance(args, (list, tuple)) and isinstance(kwargs, dict) and isinstance(options, dict)):
            raise ValueError("its args, kwargs or options have the wrong type")
        options.pop("eta", None)
        if row.attempt > 1:
            options["retries"] = row.attempt - 1
        made = fields["message_timestamp"]
        self.wrap(assemble(self.queue, kind or row.kind, tuple(args), kwargs, options, row.id, made))
        ready_at = row.run_at if row.run_at > row.sent_at else row.sent_at
        self.job = Job(self, row.attempt, row.scheduled_at or row.run_at, ready_at + self.clock)
        self.job.tenant = row.tenant or None
        if row.crashes >= 3:
            self.job.refusal = WorkerCrashed(
                "Its worker crashed 3 times while it ran. It may be what kills the process."
            )
        elif type(row) is TooCostly:
            self.job.refusal = CostTooHigh(row.error)
        if self._interrupt is not None:
            self._interrupt(self.job)

    @property
    def secrets(self) -> RunMask:
        if (known := vars(self).get("_secrets")) is None:
            kinds = self.journals.kinds
            kind = kinds.get(kinds.name_here(self.row.kind))
            known = vars(self).setdefault("_secrets", RunMask(self.row.message, kind.secret if kind else ()))
        return cast(RunMask, known)

    def mask(self, text: str) -> str:
        """The chain calls this for its log lines and spans."""
        return self.secrets.text(text)

    def open_journal(self) -> Journal:
        if self.journal is not None:
            return self.journal
        if self.closed or self.job is None:
            raise StepError("a step was reached after its job had ended. Await what the job starts.")
        # Whatever ends a run sets scheduled_at, so a first run need not ask for stored steps.
        new = Journal(
            self.journals, self.job, self.number, self.secrets, first_run=self.row.scheduled_at is None
        )
        # In one operation, since a job's threads may reach their first steps together.
        opened: Journal = vars(self).setdefault("journal", new)
        self.job.review = partial(verdict.review, opened)
        return opened

    def report_progress(self, done: float, total: float | None, note: str | None) -> None:
        if self.progress is None:
            database, writer = self.journals.sender.writer.shards.home, self.journals.writer
            vars(self).setdefault(
                "progress", ProgressReporter(database, writer, Fence(self.row.id, self.number))
            )
        assert self.progress is not None
        self.progress.report(done, total, note and self.secrets.for_storing(note))

    def close(self, *, returned: bool = False, error: BaseException | None = None) -> None:
        """The job's own code has ended."""
        self.closed = True
        if self.journal is not None:
            self.hopeless = error is not None and verdict.is_hopeless(self.journal, error)
            off_loop(self.journal.close, returned=returned, hopeless=self.hopeless)
            # So that no cycle is left for the garbage collector, which would slow short jobs by a tenth.
            self.journal.job.review = None
            self.journal = None
        if self.progress is not None:
            off_loop(self.progress.close)

    def settle(self, outcome: Outcome) -> None:
        self.settled = True
        self.owner(self, outcome)

    def hand_back(self) -> None:
        """Return a job that has not started to its queue."""
        self.settle(Outcome(self.row.id, self.number, "returned"))

    def overdue(self) -> float:
        """For how many seconds the job has been running past its time limit."""
        job = self.job  # Read once: the dispatcher drops it as soon as the outcome is stored.
        return job.overdue() if job else 0.0

    def interrupt(self, how: Callable[[Job], None]) -> None:
        """Apply `Job.cancel` or `Job.shut_down`, now or as soon as the message is decoded."""
        self._interrupt = how
        if how is Job.cancel and self.journal is not None:
            self.journal.cancellation.request()
        elif (job := self.job) is not None:
            how(job)

    def asdict(self) -> dict[str, Any]:
        """With the arguments as they were sent: the job may have changed them in place."""
        sent = encoding.decode(self.row.message)
        return {**vars(self._wrapped), "args": tuple(sent["args"]), "kwargs": sent["kwargs"]}

    def stuff_exception(self, exception: BaseException) -> None:
        super().stuff_exception(exception)  # type: ignore[no-untyped-call, unused-ignore]
        self.error = exception

    def clear_exception(self) -> None:
        super().clear_exception()
        self.error = self.fault = None

    def __str__(self) -> str:
        # Without the arguments, which Dramatiq's own worker would otherwise log.
        return f"{self.row.kind}[{self.row.id}]"

    def __repr__(self) -> str:
        return f"<Claim {self}>"


def hand_back_all(ready: SimpleQueue[Claim | None]) -> None:
    """Return the claims that no thread has taken to their queue, for any worker to run."""
    with suppress(Empty):
        while claim := ready.get_nowait():
            claim.hand_back()
