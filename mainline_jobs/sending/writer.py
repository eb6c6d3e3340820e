"""Writing prepared jobs, and blocking until they are durable or part of the caller's transaction."""

import asyncio
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.model import NewJob
from mainline_jobs.sending.batches import Batches
from mainline_jobs.sending.doubts import Doubts
from mainline_jobs.store import Connection, Database, sending
from mainline_jobs.store.sending import CallerConnection

# A process notifies a queue at most this often. A woken worker looks again once it has passed.
QUIET = 0.003


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._using: ContextVar[tuple[CallerConnection, list[object]] | None] = ContextVar(
            "using", default=None
        )
        self._notified: dict[str, float] = {}
        self._doubts = Doubts()

    @contextmanager
    def using(self, connection: object) -> Iterator[None]:
        owners: list[object] = [_owner()]
        token = self._using.set((CallerConnection(connection), owners))
        try:
            yield
        finally:
            owners.clear()
            self._using.reset(token)

    def callers_connection(self) -> CallerConnection | None:
        # A new task or thread may inherit the context, but must not share the connection.
        using = self._using.get()
        return using[0] if using and _owner() in using[1] else None

    def write_all(self, batches: Batches) -> None:
        """All of the batches or none."""
        first = next(batches, None)
        if first is None:
            return
        if batches.exhausted:
            self.write(first)
        elif caller := self.callers_connection():
            for batch in itertools.chain([first], batches):
                caller.send(batch)
        else:
            self._write_batches(first, batches)

    def create_barrier(self, key: str, parties: int) -> None:
        if caller := self.callers_connection():
            sending.create_barrier(caller, key, parties)
        else:
            self._database.retrying(lambda connection: sending.create_barrier(connection, key, parties))

    def write(self, jobs: list[NewJob]) -> list[str]:
        """Returns the waiting job's message for each job that matched a unique key."""
        if caller := self.callers_connection():
            return caller.send(jobs)
        first = jobs[0]

        def write(connection: Connection) -> list[str]:
            doubt = self._doubts.begin(first.id)()
            if len(jobs) > 1:
                return sending.send(connection, jobs, doubt)
            now = time.monotonic()
            if notify := bool(doubt) or now - self._notified.get(first.queue, 0.0) > QUIET:
                self._notified[first.queue] = now
            return sending.send_one(connection, first, doubt, notify)

        matches = self._database.retrying(write)
        self._doubts.end(first.id)
        return matches

    def _write_batches(self, first: list[NewJob], rest: Iterable[list[NewJob]]) -> None:
        def write(connection: Connection) -> DatabaseUnavailable | None:
            sending.begin(connection)
            try:
                sending.send_batches(
                    connection, itertools.chain([first], rest), self._doubts.begin(first[0].id)
                )
            except DatabaseUnavailable as error:
                return error  # Past the retries: a generator cannot be replayed.
            return None

        if error := self._database.retrying(write):
            raise error
        self._doubts.end(first[0].id)


def _owner() -> object:
    with suppress(RuntimeError):
        return asyncio.current_task() or threading.get_ident()
    return threading.get_ident()
