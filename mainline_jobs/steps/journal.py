"""The record of one run of a job, and the rule that keeps replays exact.

The rule is that an ending is final once the job has gone on from it to another step. A step's value is stored
before the job sees it. Any other ending (a failure, a cancellation, a timeout or a rollback) is *pending*: it
stays in memory, and is stored just before the job's next step starts. If the attempt ends first, no later
step has depended on that ending, so the next attempt tries the step again.

The methods that use the database block.
"""

import itertools
import threading
import time
from asyncio import CancelledError
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from time import perf_counter
from typing import Any, NoReturn, TypeVar

from dramatiq.middleware import Shutdown

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, MainlineError, StepError
from mainline_jobs.failures import reasons
from mainline_jobs.masking.run import RunMask
from mainline_jobs.model import MAX_STEPS
from mainline_jobs.steps.cancellation import Cancellation
from mainline_jobs.steps.history import AmbiguousStep, StoredSteps
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journals import Journals
from mainline_jobs.steps.live_step import LiveStep, PendingEnding
from mainline_jobs.steps.spans import Spans
from mainline_jobs.steps.transactions import CommitInDoubt, OpenTransactions, Transaction
from mainline_jobs.store import steps
from mainline_jobs.store.steps import (
    EndingRecord,
    FailureRecord,
    Fence,
    Sort,
    StepEnding,
    StepKey,
    StepRecord,
)
from mainline_middleware import Cancelled, Job, Suspend

T = TypeVar("T")

# A value larger than this is written alone, so that it does not delay a batch of other jobs' steps.
_SHARED_BYTES = 64_000
_NO_HISTORY = StoredSteps({})


class Journal:
    """Numbers a run's steps, finds their stored endings, and stores new ones."""

    def __init__(self, shared: Journals, job: Job, claim: int, secrets: RunMask, first_run: bool) -> None:
        self.shared = shared
        self.job = job
        self.secrets = secrets
        self.database = shared.sender.writer.shards.home
        self.fence = Fence(job.id, claim)
        self.loaded = first_run
        self.history = _NO_HISTORY
        self.cancellation = Cancellation(self._is_replaying, job)
        self.transactions = OpenTransactions(
            self.database, shared.sender.writer.transactions.in_test_transaction_only
        )
        self.spans = Spans(shared.tracing, job.id, secrets) if shared.tracing else None
        self.stopped: BaseException | None = None  # The exception that is ending the run, if any.
        self.pending_endings: dict[int, PendingEnding] = {}  # Keyed by position.
        self.final_errors: deque[BaseException] = deque(maxlen=100)
        # Errors of steps that have used up their own retries.
        self.exhausted_errors: deque[BaseException] = deque(maxlen=100)
        self.own_loop = threading.Lock()  # Locked during a step on an event loop that the job made itself.
        # Whether one of the job's asyncio timeouts has fired, or a step's task was cancelled.
        self.has_timed_out = False
        self.has_new_steps = False  # Whether this run has stored an ending.
        self.order = itertools.count(1)  # Numbers the steps' beginnings and endings.
        self._failures: deque[FailureRecord] = deque()
        # In the sandbox we may be writing on the job's own connection, where a rollback would undo these
        # writes. So `close` repeats them.
        self._sandbox_writes: list[tuple[list[EndingRecord], list[FailureRecord]]] = []
        self._writer = shared.writer
        self._counts: dict[tuple[Sort, str], int] = {}
        self._reached = self._new = 0
        self._numbering = threading.Lock()
        self._storing = threading.Lock()
        self._closed = False

    def number(self, sort: Sort, name: str) -> StepKey:
        """Return a call's key. Each call takes the next number for its name, however the call ends."""
        if self._closed:
            raise StepError(f"step {name!r} was reached after its job had ended. Await what the job starts.")
        with self._numbering:
            self._counts[sort, name] = occurrence = self._counts.get((sort, name), 0) + 1
        return StepKey(sort, name, occurrence)

    def load(self) -> None:
        """Read what earlier runs stored, unless that has been done."""
        with self._storing:
            if self.loaded:
                return
            stored, cancelling = self.retry_in_outage(lambda: steps.load(self.database, self.fence.job))
            if any(key.sort == "cancel" for key in stored):
                self.refuse(
                    "the job was cancelled while it ran code outside any step, and then ran steps. A replay "
                    "cannot be cancelled at the same place. Finish its clean-up by hand, and put long work "
                    "in steps."
                )
            last = max((max(step.began or 0, step.position or 0) for step in stored.values()), default=0)
            self.order = itertools.count(last + 1)
            self.history = StoredSteps(stored)
            for key, step in stored.items():
                self.secrets.note_step(key.sort, key.name, step.value)
            if cancelling:
                self.cancellation.resume(
                    delivered=any(step.ending == "cancelled" for step in stored.values())
                )
            self.loaded = True

    def reach(
        self,
        key: StepKey,
        digests: Digests | None = None,
        handled: BaseException | None = None,
        *,
        must_decide: bool = True,
    ) -> LiveStep:
        """Match a numbered call to its stored step, or begin a new step if it has none.

        `handled` is the exception that the job is handling at the call. `StoredSteps.match` explains
        `must_decide`.
        """
        if not self.loaded:
            self.load()
        if self.stopped is not None or self.job.interruption is not None:
            self.check_running()
        stored, after_own_error = None, handled is not None and self._is_own_error(handled)
        if self.history.stored:
            is_ambiguous = after_own_error and not must_decide and key not in self.history.stored
            if is_ambiguous and self.history.has_another_at(self._reached + 1):
                raise AmbiguousStep  # Another task may be on its way to that stored step.
            try:
                with self._numbering:
                    key = self.history.match(key, digests, must_decide=must_decide)
            except StepError as error:
                self.stop(error)
            stored = self.history.stored.get(key)
        if digests is not None:
            digests.place = self._reached = self._reached + 1
        if stored is None and handled is not None and digests is not None and after_own_error:
            # An earlier run got past this point without the error. So the error is new, and it ends the
            # attempt instead of starting a compensation.
            if self.history.has_another_at(digests.place) and not self.history.after_own_errors:
                self.stop(handled)
            digests.after_own_error = True
        if stored is None and key.sort != "timer":
            self._new += 1
            if len(self.history.stored) + self._new > MAX_STEPS:
                self.refuse(
                    f"step {key.name!r} is one too many: a job has at most {MAX_STEPS:,}. "
                    "Do more in each step, or send a new job to carry on."
                )
        return LiveStep(key, digests, (stored and stored.began) or next(self.order), stored)

    def check_same_path(self, *, ended: bool = False) -> None:
        """Fail a run that has skipped a step which handled an error from outside any step.

        An earlier run may have refunded an order in an `except` block, so this run must not go on to ship it.
        This is called before each new step, and when the job has `ended`. A new step at an earlier place is
        allowed, because it was lost in a rollback or added by a deploy.
        """
        for key, place in self.history.after_own_errors.items():
            if not ended and self._reached < place:
                continue
            self.refuse(
                f"step {key.name!r} ran because of an error from outside any step, which this run has not "
                "met. Put the code that failed in a step. To go on all the same, retry the job from that "
                "step."
            )

    def _is_own_error(self, error: BaseException) -> bool:
        """Whether the error comes from the job's own code, and not from a step."""
        of_steps = {
            id(one)
            for one in (*self.final_errors, *(pending.error for pending in self.pending_endings.values()))
        }
        stored = (Cancelled, CancelledError) if self.has_timed_out else Cancelled
        return not any(id(one) in of_steps or isinstance(one, stored) for one in reasons(error))

    def check_running(self) -> None:
        """Raise again whatever is ending the run, so that no step starts even if the job has caught it."""
        if self.stopped is not None:
            raise self.stopped
        interrupt = self.job.interruption
        if interrupt is Cancelled and (self.cancellation.interrupted or not self.history.stored):
            if self.cancellation.resolve_interrupt():
                self.add_pending(
                    LiveStep(StepKey("cancel", "", 1), None, next(self.order), None), "cancelled"
                )
        elif interrupt is not None:
            raise interrupt

    def add_pending(
        self,
        step: LiveStep,
        ending: StepEnding,
        error: BaseException | None = None,
        stored_error: str | None = None,
        position: int | None = None,
    ) -> None:
        """Keep an ending pending until the job's next step. `error` is what the step is about to raise."""
        inputs, seconds = str(step.digests) if step.digests else None, perf_counter() - step.clock
        record = EndingRecord(
            *step.key, step.began, position or next(self.order), inputs, ending, seconds, error=stored_error
        )
        self.pending_endings[record.position] = PendingEnding(record, error)

    def cancelled(self, step: LiveStep, position: int | None = None) -> Cancelled:
        """Deliver the job's cancellation at this step, and return the error for the step to raise."""
        self.cancellation.deliver()
        self.add_pending(step, "cancelled", error := Cancelled(), position=position)
        return error

    def note_failure(self, step: LiveStep, type: str, text: str, traceback: str) -> None:
        """Add to the step's list of failures for operators, which is written with the next endings."""
        text, traceback = map(self.secrets.for_storing, (text, traceback))
        self._failures.append(FailureRecord(*step.key[1:], next(self.order), type, text, traceback))

    @property
    def has_pending_endings(self) -> bool:
        return bool(self.pending_endings or self._failures or self.transactions.by_id)

    def finalize_endings(
        self, step: LiveStep | None, current: Transaction | None = None, lost: Iterable[StepRecord] = ()
    ) -> None:
        """Store the pending endings, which makes them final, before `step` starts or the job is suspended.

        `current` is the transaction that the step is in. `lost` has the earlier steps of that transaction
        which were rolled back to a savepoint.
        """
        with self._storing:
            name, digests = (step.key.name, step.digests) if step else ("", None)
            try:
                lost = [
                    *lost,
                    *self.retry_in_outage(lambda: self.transactions.settle(current, name, digests)),
                ]
            except CommitInDoubt:
                # Run the job again from the top. Steps that did commit are then replayed, so the job does not
                # repeat their writes.
                self.stop(Suspend(timedelta(0)))
            seen = (
                list(self.pending_endings.values()) if step is None or step.follows is None else step.follows
            )
            seen = [one for one in seen if one.record.position in self.pending_endings]
            self._store([*map(_rolled_back, lost), *(one.record for one in seen)])
            self.final_errors += [one.error for one in seen if one.error is not None]
            for one in seen:
                self.pending_endings.pop(one.record.position, None)

    def suspend(self, delay: timedelta, waits: Iterable[LiveStep]) -> NoReturn:
        """End the run. The job runs again after `delay`, or as soon as one of `waits` is over."""
        if self.has_pending_endings:
            self.finalize_endings(None)
        # A backoff may begin inside a transaction. As in a retry of the job, the transaction is rolled back
        # and later tried again as a whole.
        waiting = [step for step in waits if step.key.sort not in ("backoff", "timer")]
        if waiting and (record := self.transactions.uncommitted()):
            self.refuse(
                f"step {waiting[0].key.name!r} waits inside the transaction of step {record.name!r}, which "
                "waiting would roll back. Commit before the wait. Then retry the job."
            )
        self.stop(Suspend(delay))

    def start_again_if_replaying(self) -> None:
        """For the sandbox's `drain(replay=True)`: restart the job as soon as it has stored anything."""
        if self.shared.replaying and self.has_new_steps and not self.transactions.uncommitted():
            self.stop(Suspend(timedelta(0)))

    def write(self, record: StepRecord) -> None:
        """Store a step's value, in a batch with other jobs' steps if possible."""
        if not (self._writer and len(record.value) <= _SHARED_BYTES and self._writer.write(record)):
            self.retry_in_outage(lambda: self.database.query(*steps.record_one(record)))
        self.has_new_steps = True

    def retry_in_outage(self, work: Callable[[], T]) -> T:
        """Call `work`, and retry it through a database outage for as long as the claim may last.

        Giving up sooner would run a finished step again. Any other database error ends the attempt, so that
        the job cannot mistake it for a failure of its step.
        """
        deadline = time.monotonic() + self.shared.timings.silent.total_seconds()
        while True:
            try:
                return work()
            except DatabaseUnavailable as error:
                if self._closed or time.monotonic() > deadline:
                    self.stop(error)
                time.sleep(0.05)
            except DatabaseError as error:
                self.stop_if_fenced_out(error)
                self.stop(error)

    def stop(self, error: BaseException) -> NoReturn:
        """End the run with this error. If the run is already ending, the first error is raised again."""
        if self.stopped is None:
            self.stopped = error
        raise self.stopped

    def refuse(self, problem: str) -> NoReturn:
        """End the run with a StepError, which makes the job dead."""
        self.stop(StepError(problem))

    def stop_if_fenced_out(self, error: BaseException) -> None:
        """End the run as a shutdown would if the claim is lost, since the job may be running elsewhere."""
        if steps.is_fenced_out(error, self.fence):
            self.stop(Shutdown())

    def close(self, *, returned: bool, hopeless: bool) -> None:
        """Store what is left once the job's own code has ended.

        If the job `returned`, all of its pending endings are final. If it raised, only the failures of steps
        that used up their own retries are, so that the job's retries do not run those steps again. If the job
        is `hopeless` (about to be dead) even those are left out, so that an operator's retry does run them.
        """
        self._closed = True
        self.cancellation.close()
        exhausted_errors = [] if hopeless else [id(error) for error in self.exhausted_errors]
        endings = [
            record
            for record, error in self.pending_endings.values()
            if returned or id(error) in exhausted_errors
        ]
        for stored, failures in self._sandbox_writes:
            endings += stored
            self._failures += failures
        if endings or self._failures or self.cancellation.unreported:
            # No later step depends on these, so a failure to store them must not change the job's outcome.
            with suppress(MainlineError, Shutdown, Suspend):
                self._store(endings)
        # These errors' tracebacks refer to the journal, and that cycle would keep the job's frames alive.
        self.pending_endings.clear()
        self.final_errors.clear()
        self.exhausted_errors.clear()
        self.stopped = None

    def _store(self, endings: list[EndingRecord]) -> None:
        failures, delivered = list(self._failures), self.cancellation.unreported
        if endings or failures or delivered:
            self.retry_in_outage(
                lambda: steps.record_endings(self.database, self.fence, endings, failures, delivered)
            )
            if not self.shared.threaded:
                self._sandbox_writes.append((endings, failures))
            for _ in failures:
                self._failures.popleft()
            self.cancellation.unreported &= not delivered
            self.has_new_steps |= bool(endings)

    def _is_replaying(self) -> bool:
        return not self.loaded or self.history.is_replaying


def _rolled_back(record: StepRecord) -> EndingRecord:
    fields: dict[str, Any] = record._asdict()
    del fields["job"], fields["claim"]
    return EndingRecord(sort="run", ending="rolled_back", **fields)
