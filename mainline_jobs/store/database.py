"""A database's address, and a pool of connections to it that opens at first use."""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Self, TypeVar

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import address
from mainline_jobs.store.connection import Connection, Parameters, Row
from mainline_middleware import current_job
from mainline_middleware.native import under_gevent
from mainline_middleware.thread_pool import ThreadPool

T = TypeVar("T")

# How many connections each queue's jobs may use at once. Code outside any job gets as many again. So no queue
# waits for another's connections.
SHARE = 10
# For how many seconds after the first try a call may start another. With each try's own timeouts, a call ends
# within 10 s.
PATIENCE = 3.0
# The second try may start later, since an idle connection that a firewall has dropped takes a whole timeout
# to fail.
_SECOND_TRY_BY = 4.5


def share() -> str:
    """Return the queue whose share of the connections the caller uses, or "" outside a job."""
    job = current_job()
    return job.queue if job else ""


class Database:
    def __init__(self, url: str | None = None) -> None:
        self._url = url
        self._reset()
        _databases.add(self)

    def _reset(self) -> None:
        self._idle: list[Connection] = []
        self._users: defaultdict[str, set[object]] = defaultdict(set)
        self._threads: dict[str, ThreadPool] = {}
        self._last_failure = (0.0, "")  # When `retrying` last gave up, and why.
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)

    @cached_property
    def parameters(self) -> dict[str, str]:
        return address.resolve(self._url)

    def connect(self) -> Connection:
        """Open a connection outside the pool. The caller closes it."""
        return Connection(self.parameters)

    def query(self, sql: str, parameters: Parameters = None, timeout: float | None = 30.0) -> list[Row]:
        """Run a statement that is safe to repeat."""
        return self.retrying(lambda connection: connection.query(sql, parameters, timeout))

    def retrying(self, work: Callable[[Connection], T]) -> T:
        """Call `work` with a pooled connection, retrying for a few seconds if the database is unavailable."""
        began = time.monotonic()
        pause = 0.0
        while True:
            try:
                return self.borrow(work, began + PATIENCE - time.monotonic())
            except DatabaseUnavailable as error:
                self.close()  # What broke one connection has probably broken the rest.
                if time.monotonic() + pause - began > (PATIENCE if pause else _SECOND_TRY_BY):
                    self._last_failure = time.monotonic(), str(error)
                    raise
            time.sleep(pause)
            pause = min(pause + 0.05, 0.25)

    def in_thread(self, work: Callable[[], T], since: float | None = None) -> asyncio.Future[T]:
        """Run blocking database work in a thread, and return a future for its result.

        `since` is the monotonic time at which the caller began to wait, if that was earlier than now.
        """
        patience_ends = (since or time.monotonic()) + PATIENCE

        def run() -> T:
            # Fail at once if the database has been down for as long as this caller would retry. Otherwise
            # each queued caller would spend its own seconds retrying, one after another.
            failed_at, error = self._last_failure
            if failed_at > patience_ends:
                raise DatabaseUnavailable(error)
            return work()

        # Avoid the loop's default executor, which the app or another queue's jobs may be keeping busy.
        if (threads := self._threads.get(name := share())) is None:
            threads = self._threads[name] = ThreadPool("mainline-jobs-database", SHARE)
        loop = asyncio.get_running_loop()
        started = threads.submit(partial(contextvars.copy_context().run, run))
        awaited = asyncio.wrap_future(started, loop=loop)
        if under_gevent():
            # Under gevent these threads are greenlets in the loop's own thread. From Python 3.13, asyncio
            # then sets the result without waking the loop, so wake it here.
            started.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(lambda: None))
        return awaited

    def borrow(self, work: Callable[[Connection], T], wait: float = PATIENCE) -> T:
        """Call `work` once with a pooled connection, waiting up to `wait` seconds for one."""
        users = self._users[share()]
        # A time limit may interrupt this thread anywhere, which could make a semaphore lose count. Removing a
        # ticket from a set is safe whether or not it was added.
        ticket = object()
        try:
            with self._lock:
                if len(users) >= SHARE and not self._freed.wait_for(lambda: len(users) < SHARE, wait):
                    raise DatabaseUnavailable(f"the database is keeping all {SHARE} connections waiting")
                users.add(ticket)
                connection = self._idle.pop() if self._idle else None
            connection = connection or self.connect()
            try:
                return work(connection)
            finally:
                if connection.reusable:
                    connection.used_at = time.monotonic()
                    self._idle.append(connection)
                else:
                    connection.close()
        finally:
            with self._lock:
                users.discard(ticket)
                if len(users) == SHARE - 1:
                    self._freed.notify_all()

    def close(self, idle_for: float = 0.0) -> None:
        """Close the connections that have not been used for so many seconds. New ones open on demand."""
        cutoff = time.monotonic() - idle_for
        with self._lock:
            while self._idle and self._idle[0].used_at <= cutoff:
                self._idle.pop(0).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()


def _forget_inherited_connections() -> None:
    # Forget the connections without closing them, which would end the parent's sessions.
    for database in _databases:
        database._reset()


os.register_at_fork(after_in_child=_forget_inherited_connections)
