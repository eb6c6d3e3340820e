"""One run of a job, and the rule that keeps its replays exact: what a job has gone on from is final.

A value is stored before the job sees it. Any other ending (a failure, a cancellation, a timeout, a rollback)
is kept in memory, and stored just before the job's next step starts. If the attempt ends first, nothing has
come of it, so the next attempt tries that step again. The methods that use the database block.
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
from mainline_jobs.steps.history import StoredSteps, Unsure
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journals import Journals
from mainline_jobs.steps.live_step import LiveStep, Unsettled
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

# A larger value is written alone, so that no other step waits for it.
_SHARED_BYTES = 64_000
_NO_HISTORY = StoredSteps({})


class Journal:
    def __init__(self, shared: Journals, job: Job, claim: int, secrets: RunMask, first_run: bool) -> None:
        self.shared = shared
        self.job = job
        self.secrets = secrets
        self.database = shared.sender.writer.shards.home
        self.fence = Fence(job.id, claim)
        self.loaded = first_run
        self.history = _NO_HISTORY
        self.cancellation = Cancellation(self._is_replaying, job)
        self.transactions = OpenTransactions(self.database, shared.sender.writer.transactions.only_the_tests)
        self.spans = Spans(shared.tracing, job.id, secrets) if shared.tracing else None
        self.stopped: BaseException | None = None  # What the run is unwinding with.
        self.unsettled: dict[int, Unsettled] = {}  # By position.
        self.final_errors: deque[BaseException] = deque(maxlen=100)
        self.spent: deque[BaseException] = deque(maxlen=100)  # Of steps that have used up their own retries.
        self.own_loop = threading.Lock()  # Held by a step on an event loop that the job has made.
        self.has_timed_out = False  # Whether the job has abandoned a step, or had a timeout as one.
        self.has_new_steps = False  # Whether this run has stored an ending.
        self.order = itertools.count(1)  # Numbers the steps' beginnings and endings.
        self._failures: deque[FailureRecord] = deque()
        # A test may have lent us the job's own connection, whose rollback would take these with it.
        self._lent_writes: list[tuple[list[EndingRecord], list[FailureRecord]]] = []
        self._writer = shared.writer
        self._counts: dict[tuple[Sort, str], int] = {}
        self._reached = self._new = 0
        self._numbering = threading.Lock()
        self._storing = threading.Lock()
        self._closed = False

    def number(self, sort: Sort, name: str) -> StepKey:
        """Each call takes the next number of its name, however it ends."""
        if self._closed:
            raise StepError(f"step {name!r} was reached after its job had ended. Await what the job starts.")
        with self._numbering:
            self._counts[sort, name] = occurrence = self._counts.get((sort, name), 0) + 1
        return StepKey(sort, name, occurrence)

    def load(self) -> None:
        with self._storing:
            if self.loaded:
                return
            stored, cancelling = self.patiently(lambda: steps.load(self.database, self.fence.job))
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
                self.cancellation.resume(told=any(step.ending == "cancelled" for step in stored.values()))
            self.loaded = True

    def reach(
        self,
        key: StepKey,
        digests: Digests | None = None,
        handled: BaseException | None = None,
        *,
        sure: bool = True,
    ) -> LiveStep:
        """Find what is stored of a call that has been numbered.

        `handled` is the error that the job is handling there. `StoredSteps.match` explains `sure`.
        """
        if not self.loaded:
            self.load()
        if self.stopped is not None or self.job.interruption is not None:
            self.check_running()
        stored, after_own_error = None, handled is not None and self._is_own(handled)
        if self.history.stored:
            doubtful = after_own_error and not sure and key not in self.history.stored
            if doubtful and self.history.has_another_at(self._reached + 1):
                raise Unsure  # That step may be another task's, which is on its way to it.
            try:
                with self._numbering:
                    key = self.history.match(key, digests, sure=sure)
            except StepError as error:
                self.stop(error)
            stored = self.history.stored.get(key)
        if digests is not None:
            digests.place = self._reached = self._reached + 1
        if stored is None and handled is not None and digests is not None and after_own_error:
            # An earlier run went on from here, so this error is new, and must not set off a compensation.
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
        """Before a new step, or when the job has `ended`.

        One that has undone its work must not go on as before.

        A step that comes before the one that is missing was lost in a rollback, or added by a deploy.
        """
        for key, place in self.history.after_own_errors.items():
            if not ended and self._reached < place:
                continue
            self.refuse(
                f"step {key.name!r} ran because of an error from outside any step, which this run has not "
                "met. Put the code that failed in a step. To go on all the same, retry the job from that "
                "step."
            )

    def _is_own(self, error: BaseException) -> bool:
        """Whether it comes from the job's own code, and not from a step."""
        of_steps = {
            id(one) for one in (*self.final_errors, *(held.error for held in self.unsettled.values()))
        }
        stored = (Cancelled, CancelledError) if self.has_timed_out else Cancelled
        return not any(id(one) in of_steps or isinstance(one, stored) for one in reasons(error))

    def check_running(self) -> None:
        """No step starts while the run unwinds, whatever the job's code has caught."""
        if self.stopped is not None:
            raise self.stopped
        interrupt = self.job.interruption
        if interrupt is Cancelled and (self.cancellation.interrupted or not self.history.stored):
            if self.cancellation.landed():
                self.hold(LiveStep(StepKey("cancel", "", 1), None, next(self.order), None), "cancelled")
        elif interrupt is not None:
            raise interrupt

    def hold(
        self,
        step: LiveStep,
        ending: StepEnding,
        error: BaseException | None = None,
        stored_error: str | None = None,
        position: int | None = None,
    ) -> None:
        """Keep an ending until the job goes on from it. `error` is what the job is about to get."""
        inputs, seconds = str(step.digests) if step.digests else None, perf_counter() - step.clock
        record = EndingRecord(
            *step.key, step.began, position or next(self.order), inputs, ending, seconds, error=stored_error
        )
        self.unsettled[record.position] = Unsettled(record, error)

    def cancelled(self, step: LiveStep, position: int | None = None) -> Cancelled:
        """The error with which this step tells the job of its cancellation."""
        self.cancellation.tell()
        self.hold(step, "cancelled", error := Cancelled(), position=position)
        return error

    def note_failure(self, step: LiveStep, type: str, text: str, traceback: str) -> None:
        text, traceback = map(self.secrets.for_storing, (text, traceback))
        self._failures.append(FailureRecord(*step.key[1:], next(self.order), type, text, traceback))

    @property
    def has_to_settle(self) -> bool:
        return bool(self.unsettled or self._failures or self.transactions.by_id)

    def go_on(
        self, step: LiveStep | None, current: Transaction | None = None, lost: Iterable[StepRecord] = ()
    ) -> None:
        """Make all that the job has seen final, before it starts `step` or is suspended.

        `current` is the step's own transaction, and `lost` has the steps that a savepoint there has rolled
        back.
        """
        with self._storing:
            name, digests = (step.key.name, step.digests) if step else ("", None)
            try:
                lost = [*lost, *self.patiently(lambda: self.transactions.settle(current, name, digests))]
            except CommitInDoubt:
                # From the top, the committed steps are replayed, and their commit does not fail.
                self.stop(Suspend(timedelta(0)))
            seen = list(self.unsettled.values()) if step is None or step.follows is None else step.follows
            seen = [one for one in seen if one.record.position in self.unsettled]
            self._store([*map(_rolled_back, lost), *(one.record for one in seen)])
            self.final_errors += [one.error for one in seen if one.error is not None]
            for one in seen:
                self.unsettled.pop(one.record.position, None)

    def suspend(self, delay: timedelta, waits: Iterable[LiveStep]) -> NoReturn:
        """End the run until one of these is over."""
        if self.has_to_settle:
            self.go_on(None)
        # A transaction is rolled back for a step's backoff as it is for a job's, and tried again as a whole.
        waiting = [step for step in waits if step.key.sort not in ("backoff", "timer")]
        if waiting and (record := self.transactions.uncommitted()):
            self.refuse(
                f"step {waiting[0].key.name!r} waits inside the transaction of step {record.name!r}, which "
                "waiting would roll back. Commit before the wait. Then retry the job."
            )
        self.stop(Suspend(delay))

    def start_again_if_replaying(self) -> None:
        """For the sandbox, which can run a job again from the top as soon as it has stored anything."""
        if self.shared.replaying and self.has_new_steps and not self.transactions.uncommitted():
            self.stop(Suspend(timedelta(0)))

    def write(self, record: StepRecord) -> None:
        if not (self._writer and len(record.value) <= _SHARED_BYTES and self._writer.write(record)):
            self.patiently(lambda: self.database.query(*steps.record_one(record)))
        self.has_new_steps = True

    def patiently(self, work: Callable[[], T]) -> T:
        """Wait out an outage for as long as the claim may last: failing would run the step again.

        An error ends the attempt, since the job must not take it for the failure of its step.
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
        """End the run with this, unless it is ending with something else already."""
        if self.stopped is None:
            self.stopped = error
        raise self.stopped

    def refuse(self, problem: str) -> NoReturn:
        self.stop(StepError(problem))

    def stop_if_fenced_out(self, error: BaseException) -> None:
        """The job was rescued and may be running elsewhere, so this run ends as an interrupted one does."""
        if steps.is_fenced_out(error, self.fence):
            self.stop(Shutdown())

    def close(self, *, returned: bool, hopeless: bool) -> None:
        """The job's own code has ended. One that returned has gone on from everything.

        A step that has used up its own retries gets no more from the job's, but one from an operator's.
        """
        self._closed = True
        self.cancellation.close()
        spent = [] if hopeless else [id(error) for error in self.spent]
        endings = [record for record, error in self.unsettled.values() if returned or id(error) in spent]
        for stored, failures in self._lent_writes:
            endings += stored
            self._failures += failures
        if endings or self._failures or self.cancellation.unreported:
            # The outcome matters more than these, which no later step depends on.
            with suppress(MainlineError, Shutdown, Suspend):
                self._store(endings)
        # Their tracebacks lead back here, and would keep the job's frames alive in a cycle.
        self.unsettled.clear()
        self.final_errors.clear()
        self.spent.clear()
        self.stopped = None

    def _store(self, endings: list[EndingRecord]) -> None:
        failures, told = list(self._failures), self.cancellation.unreported
        if endings or failures or told:
            self.patiently(lambda: steps.record_endings(self.database, self.fence, endings, failures, told))
            if not self.shared.threaded:
                self._lent_writes.append((endings, failures))
            for _ in failures:
                self._failures.popleft()
            self.cancellation.unreported &= not told
            self.has_new_steps |= bool(endings)

    def _is_replaying(self) -> bool:
        return not self.loaded or self.history.behind


def _rolled_back(record: StepRecord) -> EndingRecord:
    fields: dict[str, Any] = record._asdict()
    del fields["job"], fields["claim"]
    return EndingRecord(sort="run", ending="rolled_back", **fields)
