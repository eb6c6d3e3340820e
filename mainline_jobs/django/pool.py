"""A worker's pool of Django's PostgreSQL connections. Jobs borrow them, and no thread keeps one between jobs.

Django gets each from `get_new_connection`, as it would from its own pool, and sets it up as a new one.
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

from mainline_jobs.django.admission import Admission, ConnectionRequest
from mainline_jobs.store import free_slots
from mainline_middleware import Job, current_job, safe_logger
from mainline_middleware.loop import allow_extra_thread

logger = safe_logger("mainline_jobs.django")

# For how many seconds a persistent connection is kept for the next job.
_IDLE_FOR = 2.0
# A connection that was used within this many seconds is not checked with a query, unless the server has sent
# something since.
_TRUSTED_FOR = 0.05
# How often a waiting job wakes, which is when an interrupt can reach it.
_WAKE_EVERY = 0.25
# A wait is logged once it has lasted a second, and at most once a minute.
_WARN_AFTER, _WARN_EVERY = 1.0, 60.0
# The most seconds that a layer or middleware waits. After twice this, the worker would be replaced as frozen.
_LONGEST_MIDDLEWARE_WAIT = 5.0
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
        request = ConnectionRequest(job)
        try:
            while self._wait(request):
                if (connection := self._try_to_connect(request, wrapper, parameters, connect)) is not None:
                    return connection
        finally:
            if request.connection is None:
                self._admission.leave(lambda other: other is request)
        return connect()

    def take_back(self, wrapper: Any) -> None:
        """Keep the wrapper's connection, which Django has chosen not to close, for any thread's next job."""
        request = self._admission.holder_of(connection := wrapper.connection)
        if request is not None and connection.info.transaction_status == _NO_TRANSACTION:
            wrapper.connection = None
            session = wrapper.mainline_parameters, wrapper.close_at, wrapper.isolation_level
            self._keep(_Idle(connection, time.monotonic(), *session))
        wrapper.close()  # Even with no connection, since a subclass may have state of its own to reset.
        self._admission.leave(lambda other: other is request)

    def end_requests(self, job: Job | None) -> None:
        self._admission.leave(lambda request: request.job is job)

    def _wait(self, request: ConnectionRequest) -> bool:
        """Wait to be admitted. Returns False if the wait has timed out, and the job should connect anyway."""
        earlier = request.job.interruption
        self._admission.join(request)
        if request.admitted.wait(_WAKE_EVERY):
            return True
        with (
            allow_extra_thread()
        ):  # A job that holds a connection may need a thread before it can give that back.
            return self._keep_waiting(request, earlier)

    def _keep_waiting(self, request: ConnectionRequest, earlier: object) -> bool:
        job = request.job
        while not request.admitted.is_set():
            # An async job's interrupt cancels its task, which then waits for this thread.
            if (interrupt := job.interruption) and interrupt is not earlier and not job.in_own_thread:
                raise interrupt
            now = time.monotonic()
            if now - request.began > _LONGEST_MIDDLEWARE_WAIT and not job.in_own_code:
                return False
            if now - request.began > _WARN_AFTER and now - self._warned_at > _WARN_EVERY:
                self._warned_at = now
                logger.warning(
                    "Jobs are waiting for connections to the database %r, which has few left. To run more "
                    "at once, raise its limit on connections, or connect through a pooler.",
                    self._alias,
                )
            self._admission.review()
            request.admitted.wait(_WAKE_EVERY)
        return True

    def _try_to_connect(
        self, request: ConnectionRequest, wrapper: Any, parameters: object, connect: Callable[[], Any]
    ) -> Any:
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
            return connection if self._admission.confirm(request, connection) else None
        finally:
            if request.connection is None:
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
        """Take the idle connection that was used last, so that the spare ones grow old and are closed."""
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
    """Raise if the connection is dead.

    A round trip costs as much as a short job's own query. A server that ends a session sends a message, so
    for a recently used connection it is enough that the socket has nothing to read.
    """
    if time.monotonic() - idle.since < _TRUSTED_FOR:
        socket = select.poll()
        socket.register(idle.connection.fileno(), select.POLLIN)
        if not socket.poll(0):
            return
    idle.connection.autocommit = True
    with idle.connection.cursor() as cursor:
        cursor.execute("SELECT 1")


# The job on whose behalf code runs after it has ended, when `current_job()` is None.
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
    """After a fork, drop the connections without closing them, which would end the parent's sessions."""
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


def end_requests(job: Job | None) -> None:
    """Admit the next jobs. Connections that this job left open on its own threads no longer count as ours."""
    for pool in list(_pools.values()):
        pool.end_requests(job)
