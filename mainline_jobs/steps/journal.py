"""One run of a job: the steps that it has stored, and how far it has got. Its calls block."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from dramatiq.middleware import Shutdown

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, MainlineError, StepError
from mainline_jobs.kinds import Kind
from mainline_jobs.model import MAX_STEPS, Timings
from mainline_jobs.sending.sender import Sender
from mainline_jobs.steps.branches import Branches
from mainline_jobs.steps.numbering import Tries
from mainline_jobs.steps.scribe import Scribe
from mainline_jobs.store import steps
from mainline_jobs.store.claims import Claimed
from mainline_jobs.store.steps import Fence, ProgressReport, Sort, StepKey, StepRecord, StepState

T = TypeVar("T")

# A larger value is written alone, so that no other step waits for it.
_SHARED_BYTES = 64_000


@dataclass
class Journals:
    """What a broker's journals share."""

    sender: Sender
    kinds: Mapping[str, Kind]
    timings: Timings
    threaded: bool = True  # The sandbox does everything in the test's thread.
    scribes: dict[str, Scribe] = field(default_factory=dict)

    def scribe(self, queue: str) -> Scribe | None:
        if not self.threaded:
            return None
        return self.scribes.get(queue) or self.scribes.setdefault(
            queue, Scribe(self.sender.writer.database, queue)
        )


class Journal:
    def __init__(self, shared: Journals, row: Claimed, queue: str, claim: int) -> None:
        self.sender = shared.sender
        self.kinds = shared.kinds
        self.database = shared.sender.writer.database
        self.fence = Fence(row.id, claim)
        self.tries: dict[tuple[str, object], Tries] = {}  # By name, and by the task or thread that called.
        self.branches = Branches()
        self.busy = 0  # Awaited steps that are under way.
        # Whatever ends a run sets scheduled_at, so a first run need not ask.
        self.loaded = row.scheduled_at is None
        self._stored: dict[StepKey, StepState] = {}
        self._scribe = shared.scribe(queue)
        self._patience = shared.timings.silent.total_seconds()
        self._counts: Counter[tuple[Sort, str]] = Counter()
        self._new = 0
        self._lock = threading.Lock()
        self._closed = False
        self._reports = itertools.count()
        self._progress: tuple[float, float | None, str | None] | None = None
        self._reporting = False

    def number(self, sort: Sort, name: str) -> StepKey:
        if self._closed:
            raise StepError(f"step {name!r} was reached after its job had ended. Await what the job starts.")
        with self._lock:
            self._counts[sort, name] = occurrence = self._counts[sort, name] + 1
        return StepKey(sort, name, occurrence)

    def give_back(self, key: StepKey) -> None:
        """The step turned out to be a second try at an earlier one."""
        with self._lock:
            if self._counts[key.sort, key.name] == key.occurrence:
                self._counts[key.sort, key.name] -= 1

    def load(self) -> None:
        if not self.loaded:
            self._stored = self.patiently(lambda: steps.load(self.database, self.fence.job))
            self.loaded = True

    def stored(self, key: StepKey) -> str | None:
        """The value that an earlier run stored."""
        self.load()
        return found.value if (found := self._stored.get(key)) else None

    def find(self, key: StepKey) -> StepState | None:
        """What is stored of a step. One that is new counts towards the limit."""
        self.load()
        if (found := self._stored.get(key)) is None:
            if len(self._stored) + self._new >= MAX_STEPS:
                raise StepError(
                    f"step {key.name!r} is one too many: a job has at most {MAX_STEPS:,}. "
                    "Do more in each step, or send a new job to carry on."
                )
            self._new += 1
        return found

    def write(self, record: StepRecord) -> str:
        """Store a step that has run, and return the value that counts."""
        if self._scribe and len(record.value) <= _SHARED_BYTES and self._scribe.write(record):
            return record.value
        statement = steps.record_one(record, in_transaction=False)
        [(earlier, _)] = self.patiently(lambda: self.database.query(*statement))
        return earlier or record.value

    def may_fail_transaction(self) -> bool:
        """In the sandbox, a framework's transaction may be the test's own, and hold the job's row too."""
        return self._scribe is not None or self.sender.writer.transactions.block.get() is not None

    def patiently(self, work: Callable[[], T]) -> T:
        """Wait out an outage for as long as the claim may last: failing would run the step again."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return work()
            except DatabaseUnavailable:
                if self._closed or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
            except DatabaseError as error:
                self.stop_if_fenced_out(error)
                raise

    def progress(self, done: float, total: float | None, note: str | None) -> None:
        self._progress = (done, total, note)
        if not self._reporting and self._scribe:
            self._reporting = True
            self._scribe.report_soon(self._report)

    def _report(self) -> ProgressReport:
        self._reporting = False
        number = next(self._reports)
        assert self._progress is not None
        done, total, note = self._progress
        if note is not None:
            note = note[:1000].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
        return ProgressReport(*self.fence, number, float(done), None if total is None else float(total), note)

    def close(self) -> None:
        """The job's own code has ended."""
        self._closed = True
        self.tries.clear()
        if self._progress is not None:
            with suppress(MainlineError):  # A progress bar is no reason to fail a job.
                self.database.retrying(lambda connection: steps.record_progress(connection, [self._report()]))

    def stop_if_fenced_out(self, error: Exception) -> None:
        """The job was rescued and may be running elsewhere, so this run ends as an interrupted one does."""
        if steps.is_fenced_out(error, self.fence):
            raise Shutdown from error
