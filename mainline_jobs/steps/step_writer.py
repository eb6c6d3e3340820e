"""The thread that writes a process's steps and progress, so that many share a round trip and a commit.

It is separate from the dispatchers, so they never wait for a step. It exists only to save time. If a batch
fails, each job's thread writes its own record, so a record that the database refuses fails no other job.
A record that meets a lock delays the rest of its batch by a tenth of a second at most.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from mainline_jobs.store import Connection, Database, steps
from mainline_jobs.store.steps import ProgressReport, StepRecord

# Times are in seconds. Progress is written at most this often.
_PROGRESS_EVERY = 0.25
# The writer's thread ends after this long with nothing to write.
_IDLE = 5.0
# A job's thread wakes this often while it waits, since an interrupt reaches only a thread that runs Python.
_WAKE_EVERY = 0.05
# How long the writer waits for the threads of the last batch to wake, before it starts the next.
_LINGER = 0.001

_Waiting = tuple[StepRecord, SimpleQueue[bool]]


class StepWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._records: SimpleQueue[_Waiting] = SimpleQueue()
        self._progress: SimpleQueue[Callable[[], ProgressReport]] = SimpleQueue()
        self._asleep: set[SimpleQueue[bool]] = set()  # The answers that their threads have yet to read.
        self._all_awake: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def write(self, record: StepRecord) -> bool:
        """Returns whether the record is known to be stored."""
        answer: SimpleQueue[bool] = SimpleQueue()
        self._records.put((record, answer))
        if self._thread is None:
            self._keep_alive()
        while True:
            try:
                stored = answer.get(timeout=_WAKE_EVERY)
            except Empty:
                self._keep_alive()  # The writer's thread may have ended just as the record was put.
                continue
            self._asleep.discard(answer)
            if not self._asleep:
                self._all_awake.put(None)
            return stored

    def report_soon(self, latest: Callable[[], ProgressReport]) -> None:
        self._progress.put(latest)
        self._keep_alive()

    def _keep_alive(self) -> None:
        with self._starting:
            if (thread := self._thread) is None or not thread.is_alive():
                thread = threading.Thread(target=self._run, name="step-writer", daemon=True)
                self._thread = thread
                thread.start()

    def _run(self) -> None:
        connection = None
        busy_at = reported_at = perf_counter()
        while (now := perf_counter()) < busy_at + _IDLE or not self._progress.empty():
            batch = self._next_batch(max(reported_at + _PROGRESS_EVERY - now, 0))
            reports = {}
            if (now := perf_counter()) >= reported_at + _PROGRESS_EVERY:
                reported_at = now
                latest = [self._progress.get_nowait()() for _ in range(self._progress.qsize())]
                reports = {report.job: report for report in latest}
            if not (batch or reports):
                continue
            busy_at = now
            with suppress(Exception):
                if connection is None or not connection.reusable:
                    connection = None
                    connection = self._database.connect()
            self._write(connection, batch)
            if reports and connection:
                # A lost report does no harm: a later one replaces it, and each job writes its last itself.
                with suppress(Exception):
                    steps.record_progress(connection, reports.values())
        self._thread = None
        if connection:
            connection.close()

    def _next_batch(self, patience: float) -> list[_Waiting]:
        """Take the waiting records, once the jobs of the last batch have woken.

        A job with quick steps has its next record ready as soon as it has had the GIL. If the writer did not
        wait for that, the jobs would split into two halves, each of which waits for the other's commit.
        """
        batch = []
        with suppress(Empty):
            while self._asleep or not self._all_awake.empty():
                self._all_awake.get(timeout=_LINGER)
        with suppress(Empty):
            batch.append(self._records.get(timeout=patience))
            for _ in range(self._records.qsize()):
                batch.append(self._records.get_nowait())
        return batch

    def _write(self, connection: Connection | None, batch: list[_Waiting]) -> None:
        unwritten: range | list[int] = range(len(batch))
        if batch and connection:
            with suppress(Exception):
                unwritten = steps.record_many(connection, [record for record, _ in batch])
        self._asleep = {answer for _, answer in batch}
        for place, (_, answer) in enumerate(batch):
            answer.put(place not in unwritten)
