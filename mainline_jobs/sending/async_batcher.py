"""Awaited sends that are made together share a round trip and a commit."""

import asyncio
import time
from collections import deque
from functools import partial
from typing import NamedTuple

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, SchemaError
from mainline_jobs.model import NewJob
from mainline_jobs.sending.batches import BATCH_BYTES, LARGEST_BATCH
from mainline_jobs.sending.unconfirmed_sends import UnconfirmedSends
from mainline_jobs.store import Connection, Database, sending

# Trips under way at once. Sends gather while all of them are out, so trips grow with the load.
_TRIPS = 4
# How long a send waits for another transaction's lock, which is as long as a blocking send does.
LOCK_PATIENCE = 2 * sending.TIMEOUT

Matches = dict[str, str]  # By a job's id, the message of the waiting job whose unique key it matched.


class _Rider(NamedTuple):
    job: NewJob
    stored: asyncio.Future[str | None]
    since: float


class AsyncBatcher:
    """For one event loop, and one share of the connections.

    It runs on callbacks and has no task, so that no sender's cancellation can strand the others.
    """

    def __init__(self, database: Database, unconfirmed: UnconfirmedSends) -> None:
        self._database = database
        self._unconfirmed = unconfirmed
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Rider] = deque()
        self._trips = 0

    async def write(self, job: NewJob) -> str | None:
        """Returns once the job is durable, with the waiting job's message if it matched a unique key."""
        rider = _Rider(job, self._loop.create_future(), time.monotonic())
        if job.id in self._unconfirmed:
            self._travel([rider])  # Alone, since a trip has one doubt for all of its jobs.
        else:
            if not self._waiting:
                self._loop.call_soon(self._depart)  # After the other tasks that are ready have had a turn.
            self._waiting.append(rider)
        match = await rider.stored
        self._unconfirmed.end(job.id)
        return match

    def _depart(self) -> None:
        waiting = self._waiting
        while waiting and self._trips < _TRIPS:
            riders = [waiting.popleft()]
            room = BATCH_BYTES - len(riders[0].job.message)
            while (
                waiting and len(riders) < LARGEST_BATCH and (room := room - len(waiting[0].job.message)) > 0
            ):
                riders.append(waiting.popleft())
            self._travel(riders, counted=True)

    def _travel(self, riders: list[_Rider], counted: bool = False) -> None:
        if not (riders := [rider for rider in riders if not rider.stored.cancelled()]):
            return
        work = partial(self._database.retrying, partial(self._store, [rider.job for rider in riders]))
        try:
            trip = self._database.in_thread(work, since=riders[-1].since if counted else None)
        except RuntimeError as error:  # No thread can be started.
            _fail(riders, error)
        else:
            self._trips += counted
            trip.add_done_callback(partial(self._arrive, riders, counted))

    def _store(self, jobs: list[NewJob], connection: Connection) -> Matches | None:
        doubt = min(self._unconfirmed.begin(job.id)() for job in jobs)
        refusal = None
        try:
            if (matches := sending.send_shared(connection, jobs, doubt)) is not None:
                return matches
        except DatabaseError as error:
            refusal = error
        if not doubt:  # It is certain that nothing was stored, so the next try is a first one.
            for job in jobs:
                self._unconfirmed.end(job.id)
        if refusal:
            raise refusal
        return None

    def _arrive(self, riders: list[_Rider], counted: bool, trip: asyncio.Future[Matches | None]) -> None:
        self._trips -= counted
        error = trip.exception()
        if error is None and (matches := trip.result()) is not None:
            for job, stored, _ in riders:
                if not stored.done():
                    stored.set_result(matches.get(job.id))
        elif error is not None and (len(riders) == 1 or not _may_be_one_jobs_fault(error)):
            _fail(riders, error)
        elif len(riders) > 1:
            # Halving finds the job that was refused or met a lock, and lets the others through.
            self._travel(riders[: len(riders) // 2])
            self._travel(riders[len(riders) // 2 :])
        elif (waited := time.monotonic() - riders[0].since) < LOCK_PATIENCE:
            # It waits here and not in the database, where it would keep a connection from the others.
            self._loop.call_later(min(waited / 2, 0.5), self._travel, riders)
        else:
            _fail(riders, _locked_out(riders[0].job))
        self._depart()


def _may_be_one_jobs_fault(error: BaseException) -> bool:
    # A refusal to connect has no code.
    return isinstance(error, DatabaseError) and bool(error.code) and not isinstance(error, SchemaError)


def _locked_out(job: NewJob) -> DatabaseUnavailable:
    return DatabaseUnavailable(
        f"a job of {job.kind!r} was not sent: it waited {LOCK_PATIENCE:.0f} s for a lock. Look for an open "
        "transaction that has sent the same message, or has locked the jobs' table."
    )


def _fail(riders: list[_Rider], error: BaseException) -> None:
    for rider in riders:
        if not rider.stored.done():
            # One each, or every sender's traceback would pile up on the same exception.
            own = type(error)(*error.args)
            vars(own).update(vars(error))
            rider.stored.set_exception(own)
