"""Writing prepared jobs, and blocking until they are durable or part of the caller's transaction."""

import itertools
import time
from collections.abc import Iterable, Sequence

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.model import NewJob
from mainline_jobs.sending.chunks import Chunks
from mainline_jobs.sending.transactions import Transactions
from mainline_jobs.sending.unconfirmed_sends import UnconfirmedSends
from mainline_jobs.store import Connection, Database, sending
from mainline_jobs.store.connection import Row
from mainline_jobs.store.shards import Shards

# A process notifies a queue at most this often, in seconds, because transactions that notify commit one at a
# time. A woken worker looks again after this long, and polling finds any job that is still missed.
_NOTIFY_EVERY = 0.003


class Writer:
    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.transactions = Transactions(shards)
        self._notified: dict[tuple[Database, str], float] = {}
        self.unconfirmed = UnconfirmedSends()

    @property
    def database(self) -> Database:
        return self.shards.current

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run a statement in the caller's transaction, or else by itself. It must be safe to repeat."""
        return (self.transactions.current() or self.database).query(sql, parameters)

    async def aquery(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        if query := await self.transactions.acurrent():
            return await query(sql, parameters)
        return await self.database.in_thread(lambda: self.database.query(sql, parameters))

    def write_all(self, chunks: Chunks) -> None:
        """Store all of the chunks or none."""
        first = next(chunks, None)
        if first is None:
            return
        if chunks.exhausted:
            self.write(first)
        elif caller := self.transactions.current():
            for chunk in itertools.chain([first], chunks):
                sending.send_on(caller.query, chunk)
        else:
            self.write_chunks(first, chunks)

    def write(self, jobs: list[NewJob]) -> list[str]:
        """Returns the waiting job's message for each job that matched a unique key."""
        if caller := self.transactions.current():
            return sending.send_on(caller.query, jobs)
        return self.write_alone(jobs)

    def write_alone(self, jobs: list[NewJob]) -> list[str]:
        """Store the jobs in a transaction of their own, and retry if the connection is lost."""
        first, database = jobs[0], self.database

        def write(connection: Connection) -> list[str]:
            since_first_try = self.unconfirmed.begin(first.id)()
            if len(jobs) > 1:
                return sending.send(connection, jobs, since_first_try)
            now = time.monotonic()
            if (
                notify := bool(since_first_try)
                or now - self._notified.get((database, first.queue), 0.0) > _NOTIFY_EVERY
            ):
                self._notified[database, first.queue] = now
            return sending.send_one(connection, first, since_first_try, notify)

        matches = database.retrying(write)
        self.unconfirmed.end(first.id)
        return matches

    def write_chunks(self, first: list[NewJob], rest: Iterable[list[NewJob]]) -> None:
        def write(connection: Connection) -> DatabaseUnavailable | None:
            sending.begin(connection)
            try:
                sending.send_chunks(
                    connection, itertools.chain([first], rest), self.unconfirmed.begin(first[0].id)
                )
            except DatabaseUnavailable as error:
                # Returned and not raised, so that it is not retried: a generator cannot be read twice.
                return error
            return None

        if error := self.database.retrying(write):
            raise error
        self.unconfirmed.end(first[0].id)
