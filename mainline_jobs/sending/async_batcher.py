"""Writing concurrent awaited sends in one round trip and one commit.

Blocking sends need no such batching, because PostgreSQL already flushes concurrent commits together.
"""

import asyncio
import time
from collections import deque
from functools import partial
from typing import NamedTuple

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, SchemaError
from mainline_jobs.model import NewJob
from mainline_jobs.sending.chunks import CHUNK_BYTES, LARGEST_CHUNK
from mainline_jobs.sending.unconfirmed_sends import UnconfirmedSends
from mainline_jobs.store import Connection, Database, sending

# The most round trips at once. While all are in use, new sends queue up and then share the next one.
_MAX_TRIPS = 4
# How many seconds a send waits for another transaction's lock. A blocking send waits as long.
LOCK_WAIT = 2 * sending.TIMEOUT

# For each job that was merged at once, by id, the message of the job that it was merged into.
Matches = dict[str, str]


class _PendingSend(NamedTuple):
    job: NewJob
    stored: asyncio.Future[str | None]
    since: float


class AsyncBatcher:
    """Batches the sends of one event loop to one database, on one share of the connection pool.

    It runs on callbacks and has no task of its own, so cancelling one sender cannot strand the others.
    """

    def __init__(self, database: Database, unconfirmed: UnconfirmedSends) -> None:
        self._database = database
        self._unconfirmed = unconfirmed
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_PendingSend] = deque()
        self._open_trips = 0

    async def write(self, job: NewJob) -> str | None:
        """Returns once the job is durable, with the waiting job's message if it matched a unique key."""
        send = _PendingSend(job, self._loop.create_future(), time.monotonic())
        if job.id in self._unconfirmed:
            # A repeat of an unconfirmed send goes alone, because one `since_first_try` covers a whole trip.
            self._start_trip([send])
        else:
            if not self._waiting:
                # Flush only after the other ready tasks have run, so that their sends can join this one.
                self._loop.call_soon(self._flush)
            self._waiting.append(send)
        match = await send.stored
        self._unconfirmed.end(job.id)
        return match

    def _flush(self) -> None:
        waiting = self._waiting
        while waiting and self._open_trips < _MAX_TRIPS:
            sends = [waiting.popleft()]
            room = CHUNK_BYTES - len(sends[0].job.message)
            while waiting and len(sends) < LARGEST_CHUNK and (room := room - len(waiting[0].job.message)) > 0:
                sends.append(waiting.popleft())
            self._start_trip(sends, counted=True)

    def _start_trip(self, sends: list[_PendingSend], counted: bool = False) -> None:
        """Write `sends` on a thread. Only a first try is `counted` against _MAX_TRIPS."""
        if not (sends := [send for send in sends if not send.stored.cancelled()]):
            return
        work = partial(self._database.retrying, partial(self._store, [send.job for send in sends]))
        try:
            trip = self._database.in_thread(work, since=sends[-1].since if counted else None)
        except RuntimeError as error:  # No thread can be started.
            _fail(sends, error)
        else:
            self._open_trips += counted
            trip.add_done_callback(partial(self._finish_trip, sends, counted))

    def _store(self, jobs: list[NewJob], connection: Connection) -> Matches | None:
        since_first_try = min(self._unconfirmed.begin(job.id)() for job in jobs)
        failure = None
        try:
            if (matches := sending.send_shared(connection, jobs, since_first_try)) is not None:
                return matches
        except DatabaseError as error:
            failure = error
        if not since_first_try:  # It is certain that nothing was stored, so the next try is a first one.
            for job in jobs:
                self._unconfirmed.end(job.id)
        if failure:
            raise failure
        return None

    def _finish_trip(
        self, sends: list[_PendingSend], counted: bool, trip: asyncio.Future[Matches | None]
    ) -> None:
        self._open_trips -= counted
        error = trip.exception()
        if error is None and (matches := trip.result()) is not None:
            for job, stored, _ in sends:
                if not stored.done():
                    stored.set_result(matches.get(job.id))
        elif error is not None and (len(sends) == 1 or not _may_be_one_jobs_fault(error)):
            _fail(sends, error)
        elif len(sends) > 1:
            # One job was refused or met a lock. Retrying each half isolates it, and lets the others through.
            self._start_trip(sends[: len(sends) // 2])
            self._start_trip(sends[len(sends) // 2 :])
        elif (waited := time.monotonic() - sends[0].since) < LOCK_WAIT:
            # The send waits here, because waiting in the database would keep a connection from the others.
            self._loop.call_later(min(waited / 2, 0.5), self._start_trip, sends)
        else:
            _fail(sends, _lock_wait_error(sends[0].job))
        self._flush()


def _may_be_one_jobs_fault(error: BaseException) -> bool:
    # An error with no code is a refused connection, which is no job's fault.
    return isinstance(error, DatabaseError) and bool(error.code) and not isinstance(error, SchemaError)


def _lock_wait_error(job: NewJob) -> DatabaseUnavailable:
    return DatabaseUnavailable(
        f"a job of {job.kind!r} was not sent: it waited {LOCK_WAIT:.0f} s for a lock. Look for an open "
        "transaction that has sent the same message, or has locked the jobs' table."
    )


def _fail(sends: list[_PendingSend], error: BaseException) -> None:
    for send in sends:
        if not send.stored.done():
            # Each sender gets its own copy, or all of their tracebacks would pile up on one exception.
            own = type(error)(*error.args)
            vars(own).update(vars(error))
            send.stored.set_exception(own)
