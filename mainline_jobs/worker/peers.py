"""What the groups of one process share, so that its cost grows with their number and not with its square."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from mainline_jobs.kinds import Kind
from mainline_jobs.routing import Registry
from mainline_jobs.store import Connection, workers
from mainline_jobs.store.catalog import Declaration
from mainline_jobs.store.workers import Trouble

# Hundreds that connect at once all time out, and try again at once.
_CONNECTING = 16
# In a process with more groups than this, each counts and prunes that much less often.
_FEW = 25
# With more than this, each also polls and beats less often, or idling alone would take whole cores.
_MANY = 125
_SLOWEST = 3.0


class Peer(Protocol):
    def trouble(self) -> Trouble | None: ...


class Peers:
    def __init__(self, registry: Registry, kinds: Mapping[str, Kind]) -> None:
        self._registry = registry
        self._kinds = kinds
        self._declaration: Declaration | None = None
        self._size = (0, 0, 0)
        self._turns: dict[object, float] = {}
        self._token = secrets.token_hex(4)
        self._reported = False
        self._connecting = threading.Semaphore(_CONNECTING)
        self.groups: set[Peer] = set()

    def declaration(self) -> Declaration:
        # Nothing is ever taken out of these, but Dramatiq lets an app add an actor to a running worker.
        size = (len(self._registry.queues), len(self._registry.routes), len(self._kinds))
        if self._declaration is None or size != self._size:
            return self.declare_afresh()
        return self._declaration

    def declare_afresh(self) -> Declaration:
        self._declaration = declaration = Declaration(self._registry, self._kinds)
        self._size = (len(self._registry.queues), len(self._registry.routes), len(self._kinds))
        return declaration

    @property
    def crowding(self) -> float:
        """By how much each group stretches the intervals of the upkeep that can wait."""
        return max(len(self.groups) / _FEW, 1.0)

    @property
    def pace(self) -> float:
        """By how much each group stretches its polls and heartbeats."""
        return min(max(len(self.groups) / _MANY, 1.0), _SLOWEST)

    @contextmanager
    def connecting(self, still_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait until few other groups are connecting. `still_waiting` is called once a second."""
        while not self._connecting.acquire(timeout=1):
            still_waiting()
        try:
            yield
        finally:
            self._connecting.release()

    def take_turn(self, duty: object, seconds: float) -> bool:
        """Whether it falls to the caller to do what one group does for all, once in so many seconds."""
        if (now := time.monotonic()) < self._turns.get(duty, 0.0):
            return False
        self._turns[duty] = now + seconds
        return True

    def put_off(self, duty: object, seconds: float) -> None:
        self._turns[duty] = time.monotonic() + seconds

    def report(self, connection: Connection, every: timedelta) -> None:
        """Record what is wrong with any of the groups. One that has no connection cannot do so itself."""
        if self.take_turn(self.report, every.total_seconds() / 2):
            troubles = [trouble for group in list(self.groups) if (trouble := group.trouble())]
            if troubles or self._reported:
                self._reported = True
                workers.report(connection, self._token, troubles, good_for=timedelta(seconds=10) + 3 * every)
                self._reported = bool(troubles)
