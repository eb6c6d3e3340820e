"""Deciding which job gets the next connection to one of Django's databases.

A worker may run more jobs than the database allows connections, and it shares those with the web app and with
other workers. All that they have in common is the server's own count. So a job keeps a connection only if
that leaves a reserve free, and otherwise waits.
"""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from mainline_jobs.store.free_slots import ConnectionLimit
from mainline_middleware import Job

# The reserve is this share of the limit, and this many connections at most. That is room for the web app even
# when an old and a new worker both fill their own pools (`connection_pool.MAX_CONNECTIONS`).
_RESERVE_SHARE, _LARGEST_RESERVE = 1 / 3, 20
# For how many seconds the server's count is trusted. One waiting job then connects, to count again.
_TRUSTED_FOR = 0.5


class ConnectionRequest:
    """One job's wait for a connection, and then its use of it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.began = time.monotonic()
        self.admitted = threading.Event()
        self.connection: Callable[[], Any] | None = None  # A weak reference, once the job has connected.

    @property
    def is_closed(self) -> bool:
        return self.connection is not None and bool(getattr(self.connection(), "closed", True))


class Admission:
    """The queue of one alias's requests. `idle` returns how many open connections no job is using."""

    def __init__(self, idle: Callable[[], int]) -> None:
        self._idle = idle
        self._lock = threading.Lock()
        self._waiting: list[ConnectionRequest] = []
        self._admitted: list[ConnectionRequest] = []
        self._room = 0.0  # How many connections this process could have, if it left no reserve.
        self._reserve = 0
        self._counted_at = -inf
        self._open_at_count = 0
        self._recount_at = -inf

    def join(self, request: ConnectionRequest) -> None:
        """Queue a request. One that was admitted but got no connection keeps its original place."""
        with self._lock:
            request.admitted.clear()
            self._admitted = [other for other in self._admitted if other is not request]
            self._waiting.append(request)
            self._admit()

    def leave(self, which: Callable[[ConnectionRequest], bool]) -> None:
        with self._lock:
            self._waiting = [request for request in self._waiting if not which(request)]
            self._admitted = [request for request in self._admitted if not which(request)]
            self._admit()

    def review(self) -> None:
        """Try to admit more. Waiting jobs call this regularly, since other processes disconnect unseen."""
        if time.monotonic() >= self._recount_at:
            with self._lock:
                self._admit()

    def holder_of(self, connection: object) -> ConnectionRequest | None:
        return next(
            (one for one in self._admitted if one.connection and one.connection() is connection), None
        )

    def needs_count(self) -> bool:
        """Whether the server must be asked about a connection that has just been opened or reused."""
        return self._count_is_old() or self._open() + 1 > self._open_at_count

    def note_count(self, limits: Sequence[ConnectionLimit]) -> None:
        """Take in the server's count, which includes the connection that asked for it."""
        tightest = min(limits, key=lambda limit: limit.free - reserve_of(limit), default=None)
        with self._lock:
            ours = self._open() + 1
            self._room = inf if tightest is None else ours + max(tightest.free, 0)
            self._reserve = 0 if tightest is None else reserve_of(tightest)
            self._open_at_count = ours if self._count_is_old() else max(ours, self._open_at_count)
            self._counted_at = time.monotonic()
            self._recount_at = self._counted_at + _TRUSTED_FOR

    def note_refusal(self) -> None:
        """The server has refused a connection, so assume no room for more until the next count."""
        with self._lock:
            self._room, self._open_at_count = self._open(), 0
            self._recount_at = time.monotonic() + _TRUSTED_FOR

    def confirm(self, request: ConnectionRequest, connection: object) -> bool:
        """Whether the job may keep the connection that it has got, now that the count is known."""
        with self._lock:
            holders = self._holders()
            if len(holders) + 1 + self._reserve_for(holders)(request) > self._room:
                return False
            request.connection = weakref.ref(connection)
            self._admit()
            return True

    def _admit(self) -> None:
        self._admitted = [request for request in self._admitted if not request.is_closed]
        while self._waiting:
            reserve_for = self._reserve_for(self._admitted)
            per_queue = Counter(request.job.queue for request in self._admitted)
            request = min(
                self._waiting,
                key=lambda request: (reserve_for(request), per_queue[request.job.queue], request.began),
            )
            if len(self._admitted) + 1 + reserve_for(request) > self._room:
                if (now := time.monotonic()) < self._recount_at:
                    return
                self._recount_at = now + _TRUSTED_FOR
            self._waiting.remove(request)
            self._admitted.append(request)
            request.admitted.set()

    def _reserve_for(self, others: Sequence[ConnectionRequest]) -> Callable[[ConnectionRequest], int]:
        """Return a function that says how many connections a request must leave free."""
        jobs, queues = {request.job for request in others}, {request.job.queue for request in others}
        # A process with few connections leaves few free. Otherwise a busier process would take each one that
        # became free.
        whole = min(self._reserve, 2 * len(others))

        def reserve(request: ConnectionRequest) -> int:
            # The job already holds a connection, which it gives back only if it can finish.
            if request.job in jobs:
                return 0
            # A queue with no connection may use half of the reserve, so that a busy queue cannot starve it.
            return whole if request.job.queue in queues else whole // 2

        return reserve

    def _holders(self) -> list[ConnectionRequest]:
        return [request for request in self._admitted if request.connection and not request.is_closed]

    def _open(self) -> int:
        return len(self._holders()) + self._idle()

    def _count_is_old(self) -> bool:
        return time.monotonic() - self._counted_at > _TRUSTED_FOR


def reserve_of(limit: ConnectionLimit) -> int:
    return min(round(limit.allowed * _RESERVE_SHARE), _LARGEST_RESERVE)
