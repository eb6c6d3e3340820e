"""A discrete-event simulation of queues, which starts jobs in the order that a claim does.

Times are in seconds. Nothing here touches a database.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

Rate = tuple[int, float]  # So many starts in so many seconds.


class Flow(NamedTuple):
    """A kind's attempts in one queue."""

    queue: str
    kind: str


@dataclass(slots=True, eq=False)
class Attempt:
    flow: Flow
    ready: float
    started: float
    ended: float
    priority: int = 0
    key: str | None = None
    pickup: float = 0.0  # From ready to started, when a thread is free.
    after: "After | None" = None
    awaited: bool = False  # Whether it is in another's `after`.


class After(NamedTuple):
    """Ready `lag` after these have ended, and not before `due`: a job's parents, or its last attempt."""

    attempts: list[Attempt]
    lag: float
    due: float = -inf


@dataclass(frozen=True)
class Rules:
    queue_of: Mapping[Flow, str]
    threads: Mapping[str, int]  # Across all of a queue's workers.
    rates: Mapping[str, Rate] = field(default_factory=dict)
    handover: float = 0.0  # From one job's end to the start of the job that waited for its thread.


# Priority, ready, and a number that breaks ties. It is a plain tuple because a replay makes millions.
_Waiting = tuple[int, float, int, Attempt]
_ENDS, _ARRIVES, _RATE_ALLOWS = range(3)


@dataclass(slots=True)
class _Pool:
    free: int
    waiting: list[_Waiting] = field(default_factory=list)


@dataclass(slots=True)
class _Window:
    """A rate-limited kind's latest starts, and the jobs that it is holding back."""

    starts: deque[float]
    period: float
    held: list[_Waiting] = field(default_factory=list)

    def opens(self) -> float:
        return self.starts[0] + self.period if len(self.starts) == self.starts.maxlen else -inf


class Replay:
    """One run. An awaited attempt that is not replayed ends when `ends` says, or else as recorded."""

    def __init__(self, rules: Rules, ends: Mapping[Attempt, float] | None = None) -> None:
        self.waits: defaultdict[Flow, list[float]] = defaultdict(list)
        self.ends: dict[Attempt, float] = {}
        # The longest wait of a job that something held up, as opposed to one that was slow to be picked up.
        self.longest = 0.0
        self._outside = ends or {}
        self._handover = rules.handover
        pools = {queue: _Pool(threads) for queue, threads in rules.threads.items()}
        self._pools = {flow: pools[queue] for flow, queue in rules.queue_of.items() if queue in pools}
        self._windows = {kind: _Window(deque(maxlen=n), period) for kind, (n, period) in rules.rates.items()}
        self._events: list[tuple[float, int, int, Attempt]] = []
        self._keys: dict[tuple[str, str], list[_Waiting]] = {}
        self._followers: defaultdict[Attempt, list[Attempt]] = defaultdict(list)
        self._unmet: dict[Attempt, int] = {}
        self._numbers = count()

    def run(self, attempts: list[Attempt]) -> "Replay":
        """Replay attempts that are in order of `ready`."""
        self._link(attempts)
        events = self._events
        for attempt in attempts:
            if attempt.after is None:
                while events and events[0][0] <= attempt.ready:
                    self._step()
                self._arrive(attempt, attempt.ready)
        while events:
            self._step()
        return self

    def _link(self, attempts: list[Attempt]) -> None:
        replayed = {attempt for attempt in attempts if attempt.awaited}
        for attempt in attempts:
            if attempt.after is not None:
                unmet = replayed.intersection(attempt.after.attempts)
                self._unmet[attempt] = len(unmet)
                for earlier in unmet:
                    self._followers[earlier].append(attempt)
                if not unmet:
                    self._release(attempt)

    def _release(self, attempt: Attempt) -> None:
        assert attempt.after is not None
        earlier, lag, due = attempt.after
        last = max(self.ends.get(one, self._outside.get(one, one.ended)) for one in earlier)
        heappush(self._events, (max(last + lag, due), _ARRIVES, next(self._numbers), attempt))

    def _step(self) -> None:
        now, event, _, attempt = heappop(self._events)
        if event == _ENDS:
            self._end(attempt, now)
        elif event == _ARRIVES:
            self._arrive(attempt, now)
        else:
            self._open_window(attempt, now)

    def _arrive(self, attempt: Attempt, now: float) -> None:
        waiting = (attempt.priority, now, next(self._numbers), attempt)
        if attempt.key is not None:
            key = (attempt.flow.kind, attempt.key)
            if key in self._keys:
                heappush(self._keys[key], waiting)
                return
            self._keys[key] = []
        pool = self._pools[attempt.flow]
        heappush(pool.waiting, waiting)
        self._fill(pool, now)

    def _end(self, attempt: Attempt, now: float) -> None:
        pool = self._pools[attempt.flow]
        pool.free += 1
        if attempt.awaited:
            self.ends[attempt] = now
            for follower in self._followers.pop(attempt, ()):
                self._unmet[follower] -= 1
                if not self._unmet[follower]:
                    self._release(follower)
        if attempt.key is not None:
            key = (attempt.flow.kind, attempt.key)
            if self._keys[key]:
                self._admit(heappop(self._keys[key]), now)
            else:
                del self._keys[key]
        if pool.waiting:
            self._fill(pool, now)

    def _admit(self, waiting: _Waiting, now: float) -> None:
        *_, attempt = waiting
        pool = self._pools[attempt.flow]
        heappush(pool.waiting, waiting)
        self._fill(pool, now)

    def _fill(self, pool: _Pool, now: float) -> None:
        while pool.free and pool.waiting:
            _, ready, number, attempt = waiting = heappop(pool.waiting)
            if self._windows and not self._rate_allows(waiting, now):
                continue
            pool.free -= 1
            wait = attempt.pickup
            if now > ready:
                wait = max(wait, now - ready + self._handover)
                if wait > self.longest and wait > attempt.pickup:
                    self.longest = wait
            self.waits[attempt.flow].append(wait)
            heappush(self._events, (ready + wait + attempt.ended - attempt.started, _ENDS, number, attempt))

    def _rate_allows(self, waiting: _Waiting, now: float) -> bool:
        """Take a start from the job's rate limit, or else hold the job until there is one."""
        *_, attempt = waiting
        window = self._windows.get(attempt.flow.kind)
        if window is None:
            return True
        allowed = window.opens() <= now
        if allowed:
            window.starts.append(now)
        else:
            heappush(window.held, waiting)
        # One held job at a time goes back to its queue, and its start lets out the next.
        if window.held and (allowed or len(window.held) == 1):
            heappush(self._events, (max(window.opens(), now), _RATE_ALLOWS, next(self._numbers), attempt))
        return allowed

    def _open_window(self, attempt: Attempt, now: float) -> None:
        window = self._windows[attempt.flow.kind]
        if window.held and window.opens() <= now:
            self._admit(heappop(window.held), now)
