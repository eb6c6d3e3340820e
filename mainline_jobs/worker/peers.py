"""What the groups of one process share, so that its cost grows with their number and not with its square."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from math import inf
from typing import Protocol

from mainline_jobs.kinds import Kind
from mainline_jobs.routing import Registry
from mainline_jobs.store import Connection, workers
from mainline_jobs.store.catalog import Declaration
from mainline_jobs.store.workers import Trouble

# Hundreds that connect at once all time out, and try again at once.
_CONNECTING = 8
# In a process with more groups than this, each counts and prunes that much less often.
_FEW = 25
# With more than this, each also polls and beats less often, or idling alone would take whole cores.
_MANY = 125
_SLOWEST = 3.0


class Peer(Protocol):
    def trouble(self) -> Trouble | None: ...


class Watched(Protocol):
    due: float  # By when its thread comes round again, or else it is taken to be wedged.


class Gate:
    """Lets a few threads connect at a time."""

    def __init__(self) -> None:
        self._places = threading.Semaphore(_CONNECTING)

    @contextmanager
    def passing(self, waiter: Watched) -> Iterator[None]:
        """The time in line is not held against the waiter."""
        allowed, waiter.due = waiter.due - time.perf_counter(), inf
        with self._places:
            waiter.due = time.perf_counter() + allowed
            yield

    @contextmanager
    def shut(self) -> Iterator[None]:
        with ExitStack() as taken:
            for _ in range(_CONNECTING):
                taken.enter_context(self._places)
            yield


class Peers:
    def __init__(self, registry: Registry, kinds: Mapping[str, Kind]) -> None:
        self._registry = registry
        self._kinds = kinds
        self._declaration: Declaration | None = None
        self._size = (0, 0, 0)
        self._turns: dict[object, float] = {}
        self._token = secrets.token_hex(4)
        self._reported = False
        # One each, or a group's keeper would wait in line behind every other group's dispatcher.
        self.dispatchers_gate, self.keepers_gate = Gate(), Gate()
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
