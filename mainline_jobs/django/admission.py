"""Which job may have a connection to one of Django's databases next.

A worker may run more jobs than the database allows connections, and it shares those with the web app and
with other workers. Nothing coordinates them but the server's own count: a job keeps a connection only if
that leaves a reserve free, and otherwise waits its turn.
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


class PlaceInLine:
    """One job's wait for a connection, and then its use of it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.began = time.monotonic()
        self.admitted = threading.Event()
        self.connection: Callable[[], Any] | None = None  # A weak reference, once the job has connected.

    @property
    def over(self) -> bool:
        return self.connection is not None and bool(getattr(self.connection(), "closed", True))


class Admission:
    """`idle` says how many connections the process has open that no job is using."""

    def __init__(self, idle: Callable[[], int]) -> None:
        self._idle = idle
        self._lock = threading.Lock()
        self._waiting: list[PlaceInLine] = []
        self._admitted: list[PlaceInLine] = []
        self._room = 0.0  # How many connections this process could have, if it left no reserve.
        self._reserve = 0
        self._counted_at = -inf
        self._open_at_count = 0
        self._recount_at = -inf

    def join(self, turn: PlaceInLine) -> None:
        """A turn that was admitted in vain goes back to its place in the line."""
        with self._lock:
            turn.admitted.clear()
            self._admitted = [other for other in self._admitted if other is not turn]
            self._waiting.append(turn)
            self._admit()

    def leave(self, which: Callable[[PlaceInLine], bool]) -> None:
        with self._lock:
            self._waiting = [turn for turn in self._waiting if not which(turn)]
            self._admitted = [turn for turn in self._admitted if not which(turn)]
            self._admit()

    def review(self) -> None:
        """Waiting jobs call this now and then, since nothing says when another process lets one go."""
        if time.monotonic() >= self._recount_at:
            with self._lock:
                self._admit()

    def holder_of(self, connection: object) -> PlaceInLine | None:
        return next((t for t in self._admitted if t.connection and t.connection() is connection), None)

    def needs_count(self) -> bool:
        """Whether the server must be asked about a connection that has just been opened or reused."""
        return self._count_is_old() or self._open() + 1 > self._open_at_count

    def note_count(self, limits: Sequence[ConnectionLimit]) -> None:
        """The count includes the connection that asked."""
        tightest = min(limits, key=lambda limit: limit.free - reserve_of(limit), default=None)
        with self._lock:
            ours = self._open() + 1
            self._room = inf if tightest is None else ours + max(tightest.free, 0)
            self._reserve = 0 if tightest is None else reserve_of(tightest)
            self._open_at_count = ours if self._count_is_old() else max(ours, self._open_at_count)
            self._counted_at = time.monotonic()
            self._recount_at = self._counted_at + _TRUSTED_FOR

    def note_refusal(self) -> None:
        with self._lock:
            self._room, self._open_at_count = self._open(), 0
            self._recount_at = time.monotonic() + _TRUSTED_FOR

    def confirm(self, turn: PlaceInLine, connection: object) -> bool:
        """Whether the job may keep the connection that it has got, now that the count is known."""
        with self._lock:
            holders = self._holders()
            if len(holders) + 1 + self._reserve_for(holders)(turn) > self._room:
                return False
            turn.connection = weakref.ref(connection)
            self._admit()
            return True

    def _admit(self) -> None:
        self._admitted = [turn for turn in self._admitted if not turn.over]
        while self._waiting:
            reserve_for = self._reserve_for(self._admitted)
            held = Counter(turn.job.queue for turn in self._admitted)
            turn = min(self._waiting, key=lambda turn: (reserve_for(turn), held[turn.job.queue], turn.began))
            if len(self._admitted) + 1 + reserve_for(turn) > self._room:
                if (now := time.monotonic()) < self._recount_at:
                    return
                self._recount_at = now + _TRUSTED_FOR
            self._waiting.remove(turn)
            self._admitted.append(turn)
            turn.admitted.set()

    def _reserve_for(self, others: Sequence[PlaceInLine]) -> Callable[[PlaceInLine], int]:
        """How many connections a turn must leave free."""
        jobs, queues = {turn.job for turn in others}, {turn.job.queue for turn in others}
        # The fewer a process has, the fewer it leaves. Or a busier one would take each that became free.
        whole = min(self._reserve, 2 * len(others))

        def reserve(turn: PlaceInLine) -> int:
            if turn.job in jobs:  # It holds a connection, which it gives back only if it can finish.
                return 0
            # The other half is for queues that have none, so that a busy queue does not keep them waiting.
            return whole if turn.job.queue in queues else whole // 2

        return reserve

    def _holders(self) -> list[PlaceInLine]:
        return [turn for turn in self._admitted if turn.connection and not turn.over]

    def _open(self) -> int:
        return len(self._holders()) + self._idle()

    def _count_is_old(self) -> bool:
        return time.monotonic() - self._counted_at > _TRUSTED_FOR


def reserve_of(limit: ConnectionLimit) -> int:
    return min(round(limit.allowed * _RESERVE_SHARE), _LARGEST_RESERVE)
