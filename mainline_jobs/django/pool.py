"""In a worker, Django's PostgreSQL connections belong to jobs, and no thread has one between jobs.

Django asks for each in `get_new_connection`, as it would ask its own pool, and sets it up afresh.
"""

import functools
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from typing import Any, NamedTuple

from django.db import connections

from mainline_jobs.django.admission import Admission, PlaceInLine
from mainline_jobs.store import free_slots
from mainline_middleware import Job, current_job, safe_logger
from mainline_middleware.loop import stand_aside

logger = safe_logger("mainline_jobs.django")

# For how many seconds a persistent connection is kept for the next job.
_IDLE_FOR = 2.0
# One that was in use this recently is taken to work, unless the server has said something since.
_TRUSTED_FOR = 0.05
# How often a waiting job wakes, which is when an interrupt can reach it.
_WAKE_EVERY = 0.25
# A wait is logged once it has lasted this long, but only once in the second interval.
_WARN_AFTER, _WARN_EVERY = 1.0, 60.0
# Outside a job's own code, a wait of twice this would have the worker replaced as frozen.
_PATIENCE_OF_MIDDLEWARE = 5.0
_NO_TRANSACTION = 0  # libpq's PQTRANS_IDLE


class _Idle(NamedTuple):
    connection: Any
    since: float
    parameters: object  # What it was opened with. An app may point an alias elsewhere at any time.
    close_at: float | None  # These two are the attributes of Django's wrapper that belong to the session.
    isolation_level: object


class OrmPool:
    """One alias's connections. A `wrapper` is Django's DatabaseWrapper, and a `connection` the driver's."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []  # Oldest first.
        self._closer: threading.Thread | None = None
        self._admission = Admission(lambda: len(self._idle))
        self._warned_at = -inf

    def lend(self, job: Job, wrapper: Any, parameters: object, connect: Callable[[], Any]) -> Any:
        turn = PlaceInLine(job)
        try:
            while self._wait(turn):
                if (connection := self._try(turn, wrapper, parameters, connect)) is not None:
                    return connection
        finally:
            if turn.connection is None:
                self._admission.leave(lambda other: other is turn)
        return connect()

    def take_back(self, wrapper: Any) -> None:
        """Keep the wrapper's connection, which Django has chosen not to close, for any thread's next job."""
        turn = self._admission.holder_of(connection := wrapper.connection)
        if turn is not None and connection.info.transaction_status == _NO_TRANSACTION:
            wrapper.connection = None
            session = wrapper.mainline_parameters, wrapper.close_at, wrapper.isolation_level
            self._keep(_Idle(connection, time.monotonic(), *session))
        wrapper.close()  # Even with no connection, since a subclass may have state of its own to reset.
        self._admission.leave(lambda other: other is turn)

    def end_turns(self, job: Job | None) -> None:
        self._admission.leave(lambda turn: turn.job is job)

    def _wait(self, turn: PlaceInLine) -> bool:
        """Returns False if the job can wait no longer, and must take its chance."""
        earlier = turn.job.interruption
        self._admission.join(turn)
        if turn.admitted.wait(_WAKE_EVERY):
            return True
        with stand_aside():  # A job that holds a connection may need a thread before it can give that back.
            return self._wait_on(turn, earlier)

    def _wait_on(self, turn: PlaceInLine, earlier: object) -> bool:
        job = turn.job
        while not turn.admitted.is_set():
            # An async job's interrupt cancels its task, which then waits for this thread.
            if (interrupt := job.interruption) and interrupt is not earlier and not job.in_own_thread:
                raise interrupt
            now = time.monotonic()
            if now - turn.began > _PATIENCE_OF_MIDDLEWARE and not job.in_own_code:
                return False
            if now - turn.began > _WARN_AFTER and now - self._warned_at > _WARN_EVERY:
                self._warned_at = now
                logger.warning(
                    "Jobs are waiting for connections to the database %r, which has few left. To run more "
                    "at once, raise its limit on connections, or connect through a pooler.",
                    self._alias,
                )
            self._admission.review()
            turn.admitted.wait(_WAKE_EVERY)
        return True

    def _try(self, turn: PlaceInLine, wrapper: Any, parameters: object, connect: Callable[[], Any]) -> Any:
        """A connection that the job may keep, or None."""
        try:
            connection = self._reuse(wrapper, parameters) or connect()
        except wrapper.Database.OperationalError as error:
            if not free_slots.is_refusal_for_room(error):
                raise
            self._admission.note_refusal()
            return None
        try:
            if self._admission.needs_count():
                self._count(wrapper, connection)
            return connection if self._admission.confirm(turn, connection) else None
        finally:
            if turn.connection is None:
                connection.close()

    def _count(self, wrapper: Any, connection: Any) -> None:
        connection.autocommit = True  # Django sets this next.
        try:
            limits = free_slots.limits(connection)
        except wrapper.Database.Error:
            if connection.closed:
                raise
            limits = []  # The server does not tell, so only its refusals make jobs wait.
        self._admission.note_count(limits)

    def _reuse(self, wrapper: Any, parameters: object) -> Any:
        """The idle connection that was used last, so that those which are not needed grow old."""
        while True:
            with self._lock:
                if not self._idle:
                    return None
                idle = self._idle.pop()
            if idle.parameters == parameters:
                with suppress(wrapper.Database.Error):  # The database may have restarted.
                    _check(idle)
                    wrapper.close_at, wrapper.isolation_level = idle.close_at, idle.isolation_level
                    return idle.connection
            idle.connection.close()

    def _keep(self, idle: _Idle) -> None:
        with self._lock:
            if self._closer is None:
                closer = threading.Thread(target=self._close_idle, name="django-connections", daemon=True)
                try:
                    closer.start()
                except RuntimeError:  # The process can have no more threads.
                    idle.connection.close()
                    return
                self._closer = closer
            self._idle.append(idle)

    def _close_idle(self) -> None:
        while True:
            with self._lock:
                while self._idle and self._idle[0].since + _IDLE_FOR <= time.monotonic():
                    self._idle.pop(0).connection.close()
                if not self._idle:
                    self._closer = None
                    return
                due = self._idle[0].since + _IDLE_FOR
            time.sleep(max(due - time.monotonic(), 0.0))


def _check(idle: _Idle) -> None:
    """A round trip costs as much as a short job's own query, and a server that ends a session says so."""
    if time.monotonic() - idle.since < _TRUSTED_FOR:
        socket = select.poll()
        socket.register(idle.connection.fileno(), select.POLLIN)
        if not socket.poll(0):
            return
    idle.connection.autocommit = True
    with idle.connection.cursor() as cursor:
        cursor.execute("SELECT 1")


# For code that runs for a job after it has ended, when there is no current job.
borrower: ContextVar[Job | None] = ContextVar("mainline_connection_borrower", default=None)

_pools: dict[str, OrmPool] = {}


@functools.cache
def lend_connections_to_jobs() -> None:
    """Django has no hook before it connects, so this wraps the method. Outside a job it acts as before."""
    from django.db.backends.postgresql.base import DatabaseWrapper

    connect = DatabaseWrapper.get_new_connection

    @functools.wraps(connect)
    def connect_for_job(wrapper: DatabaseWrapper, conn_params: dict[str, Any]) -> Any:
        vars(wrapper)["mainline_parameters"] = conn_params
        if (job := current_job() or borrower.get()) is None or wrapper.settings_dict["OPTIONS"].get("pool"):
            return connect(wrapper, conn_params)
        return _pool_of(wrapper).lend(job, wrapper, conn_params, lambda: connect(wrapper, conn_params))

    DatabaseWrapper.get_new_connection = connect_for_job  # type: ignore[method-assign, assignment]
    os.register_at_fork(after_in_child=_forget_the_parents_sessions)


def _forget_the_parents_sessions() -> None:
    """They are dropped, since closing would end them. A child's first query then opens its own."""
    _pools.clear()
    for wrapper in connections.all(initialized_only=True):
        if wrapper.vendor == "postgresql" and wrapper.connection is not None:
            wrapper.connection = None
            wrapper.in_atomic_block = wrapper.needs_rollback = False  # The transaction is the parent's too.
            wrapper.savepoint_ids, wrapper.atomic_blocks = [], []
            wrapper.close()  # So that a subclass forgets what it has set in the session.


def take_back(wrapper: Any) -> None:
    if wrapper.connection is not None and "mainline_parameters" in vars(wrapper):
        _pool_of(wrapper).take_back(wrapper)


def _pool_of(wrapper: Any) -> OrmPool:
    return _pools.get(wrapper.alias) or _pools.setdefault(wrapper.alias, OrmPool(wrapper.alias))


def end_turns(job: Job | None) -> None:
    """Let the next jobs in. What this one has left open, on threads of its own, counts as someone else's."""
    for pool in list(_pools.values()):
        pool.end_turns(job)
