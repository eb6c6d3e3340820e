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
from mainline_jobs.steps import run_outcome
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
    """One attempt at a job, from the moment that a worker claims it until its outcome is stored."""

    # What the actor is called with. The wrapped message keeps typed arguments as plain data.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    # These defaults are on the class to save time, since most jobs never set them.
    job: Job | None = None
    started: float | None = None
    settled = False
    on_loop = False  # Whether it is an async job that holds no thread.
    fiber: Fiber | None = None  # The greenlet that runs such a job.
    journals: Journals
    journal: Journal | None = None  # Set once the job has used a step.
    progress: ProgressReporter | None = None
    closed = False
    hopeless = False  # Whether every later attempt would fail as this one has.
    _interrupt: Callable[[Job], None] | None = None

    # What happened to the job, and what middleware asked for. The executor makes an outcome of these.
    error: BaseException | None = None  # What the job raised, or what it was rejected with.
    fault: BaseException | None = None  # The error of a hook that should have added to the outcome.
    rerun: tuple[str, float] | None = None  # The message to run again, and the delay in seconds.
    result: tuple[str, float] | None = None  # Encoded, and the seconds to keep it for.
    followers: tuple[NewJob, ...] = ()

    def __init__(
        self, row: Claimed, queue: str, number: int, clock: float, owner: "Callable[[Claim, Outcome], None]"
    ) -> None:
        """Wrap a row that a round trip returned.

        `number` identifies the claim in the database. Adding `clock` to one of the database's times gives a
        `perf_counter` value. `owner` is called with the outcome, and stores it.
        """
        self.row = row
        self.queue = queue
        self.number = number
        self.clock = clock
        self.owner = owner

    def open(self, kind: str | None = None) -> None:
        """Decode the message and build the job.

        The row's queue, kind and attempt override the message's, since operators and retries change only the
        row. `kind` is this process's name for a kind that has been renamed.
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
        """Hide the job's secrets in a text. The chain calls this for its log lines and spans."""
        return self.secrets.text(text)

    def open_journal(self) -> Journal:
        """Return the record of the job's steps, which is created when it reaches the first."""
        if self.journal is not None:
            return self.journal
        if self.closed or self.job is None:
            raise StepError("a step was reached after its job had ended. Await what the job starts.")
        # The end of any run sets scheduled_at. Without it this is the first run, which has no steps to read.
        new = Journal(
            self.journals, self.job, self.number, self.secrets, first_run=self.row.scheduled_at is None
        )
        # setdefault is atomic, and several of a job's threads may reach their first steps together.
        opened: Journal = vars(self).setdefault("journal", new)
        self.job.review = partial(run_outcome.review, opened)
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
        """Finish writing the job's steps and progress, once its own code has ended."""
        self.closed = True
        if self.journal is not None:
            self.hopeless = error is not None and run_outcome.would_fail_again(self.journal, error)
            off_loop(self.journal.close, returned=returned, hopeless=self.hopeless)
            # Break the reference cycle. Leaving it to the garbage collector slows short jobs by a tenth.
            self.journal.job.review = None
            self.journal = None
        if self.progress is not None:
            off_loop(self.progress.close)

    def settle(self, outcome: Outcome) -> None:
        """Give the claim its outcome, which its owner then stores."""
        self.settled = True
        self.job = None  # Break the reference cycle, so that the job is freed at once.
        self.owner(self, outcome)

    def hand_back(self) -> None:
        """Return a job that has not started to its queue."""
        self.settle(Outcome(self.row.id, self.number, "returned"))

    def overdue(self) -> float:
        """For how many seconds the job has been running past its time limit."""
        job = self.job  # Read once, since `settle` drops it.
        return job.overdue() if job else 0.0

    def interrupt(self, how: Callable[[Job], None]) -> None:
        """Apply `Job.cancel` or `Job.shut_down`, now or as soon as the message is decoded."""
        self._interrupt = how
        if how is Job.cancel and self.journal is not None:
            self.journal.cancellation.request()
        elif (job := self.job) is not None:
            how(job)

    def asdict(self) -> dict[str, Any]:
        """Return the message's fields, with the arguments as sent: the job may have changed them."""
        sent = encoding.decode(self.row.message)
        return {**vars(self._wrapped), "args": tuple(sent["args"]), "kwargs": sent["kwargs"]}

    def stuff_exception(self, exception: BaseException) -> None:
        super().stuff_exception(exception)  # type: ignore[no-untyped-call, unused-ignore]
        self.error = exception

    def clear_exception(self) -> None:
        super().clear_exception()
        self.error = self.fault = None

    def __str__(self) -> str:
        # Leave out the arguments, because Dramatiq's own worker logs this text.
        return f"{self.row.kind}[{self.row.id}]"

    def __repr__(self) -> str:
        return f"<Claim {self}>"


def hand_back_all(ready: SimpleQueue[Claim | None]) -> None:
    """Return the claims that no thread has taken to their queue, for any worker to run."""
    with suppress(Empty):
        while claim := ready.get_nowait():
            claim.hand_back()
