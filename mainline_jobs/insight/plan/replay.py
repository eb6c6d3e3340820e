"""A discrete-event simulation of queues, which starts jobs in the order that a claim does.

Times are in seconds. Nothing here touches a database.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, NamedTuple

from mainline_jobs.insight.plan.pools import ArrivalPool, FairPool, Pool, WaitingLane
from mainline_jobs.routing import Queue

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
    tenant: str = ""
    pickup: float = 0.0  # From ready to started, when a thread is free.
    after: "After | None" = None
    awaited: bool = False  # Whether another attempt's `after` names it.


class After(NamedTuple):
    """When a dependent attempt becomes ready: `lag` seconds after `attempts` end, and not before `due`.

    `attempts` are those of the job's parents, or the job's own previous attempt.
    """

    attempts: list[Attempt]
    lag: float
    due: float = -inf


@dataclass(frozen=True)
class Rules:
    queue_of: Mapping[Flow, str]
    threads: Mapping[str, int]  # Across all of a queue's workers.
    rates: Mapping[str, Sequence[Rate]] = field(default_factory=dict)
    handover: float = 0.0  # From one job's end to the start of the job that waited for its thread.
    tenant_rates: Mapping[str, Sequence[Rate]] = field(default_factory=dict)
    queues: Mapping[str, Queue] = field(default_factory=dict)  # For `fair` and `tenant_limit`.


# A waiting job: its ready time, a number that breaks ties, and its attempt. It is a plain tuple because a
# replay makes millions.
_Waiting = tuple[float, int, Attempt]
_ENDS, _ARRIVES, _KIND_ALLOWED, _LANE_ALLOWED = range(4)


class _Window:
    """The latest starts that some rate limits count. `opens` is when the limits next allow a start."""

    def __init__(self, rates: Sequence[Rate]) -> None:
        self._rates = rates
        self._starts: deque[float] = deque(maxlen=max(most for most, _ in rates))
        self.opens = -inf

    def start(self, now: float) -> None:
        starts = self._starts
        starts.append(now)
        self.opens = max(
            [starts[-most] + period if len(starts) >= most else -inf for most, period in self._rates]
        )


class Replay:
    """One run of the simulation.

    An attempt may wait for another that this run does not replay. That one ends when `ends` says, or else
    when it really did.
    """

    def __init__(self, rules: Rules, ends: Mapping[Attempt, float] | None = None) -> None:
        self.waits: defaultdict[Flow, list[float]] = defaultdict(list)
        self.ends: dict[Attempt, float] = {}
        # The longest wait for a thread, a key or a limit. It leaves out slow pickups, which no budget
        # shortens.
        self.longest = 0.0
        self._outside = ends or {}
        self._handover = rules.handover
        self._tenant_rates = rules.tenant_rates
        self._rated = {*rules.rates, *rules.tenant_rates}
        pools = {name: _pool(rules.queues.get(name), threads) for name, threads in rules.threads.items()}
        self._pools = {flow: pools[queue] for flow, queue in rules.queue_of.items() if queue in pools}
        self._windows = {kind: _Window(rates) for kind, rates in rules.rates.items()}
        self._tenant_windows: dict[tuple[str, str], _Window] = {}
        self._events: list[tuple[float, int, int, Any]] = []
        self._keys_held: set[tuple[str, str]] = set()
        self._parked: dict[tuple[str, str], list[tuple[int, _Waiting]]] = {}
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
        now, event, _, subject = heappop(self._events)
        if event == _ENDS:
            self._end(subject, now)
        elif event == _ARRIVES:
            self._arrive(subject, now)
        elif event == _KIND_ALLOWED:
            pool, kind = subject
            pool.held_kinds.discard(kind)
            self._fill(pool, now)
        else:
            pool, lane = subject
            pool.resume(lane)
            self._fill(pool, now)

    def _arrive(self, attempt: Attempt, now: float) -> None:
        pool, waiting = self._pools[attempt.flow], (now, next(self._numbers), attempt)
        lane = pool.lane(attempt.flow.kind, attempt.priority, attempt.tenant, now)
        limited = lane.kind in self._rated or pool.tenant_limit or attempt.key is not None
        if pool.free and not (limited or pool.open_lanes):
            self._start(pool, lane, waiting, now)  # Most jobs find a free thread, and need no place in line.
            return
        pool.put(lane, waiting)
        if pool.free:
            self._fill(pool, now)

    def _end(self, attempt: Attempt, now: float) -> None:
        pool = self._pools[attempt.flow]
        pool.end(attempt.flow.kind, attempt.tenant)
        if attempt.awaited:
            self.ends[attempt] = now
            for follower in self._followers.pop(attempt, ()):
                self._unmet[follower] -= 1
                if not self._unmet[follower]:
                    self._release(follower)
        if attempt.key is not None:
            key = (attempt.flow.kind, attempt.key)
            self._keys_held.remove(key)
            if parked := self._parked.get(key):
                _, waiting = heappop(parked)
                ready, _, following = waiting
                its_pool = self._pools[following.flow]
                its_pool.put(its_pool.lane(key[0], following.priority, following.tenant, ready), waiting)
                self._fill(its_pool, now)
        if pool.open_lanes:
            self._fill(pool, now)

    def _fill(self, pool: Pool, now: float) -> None:
        while pool.free and pool.open_lanes and (lane := pool.next_lane()):
            if lane.kind in self._rated and self._over_rate(pool, lane, now):
                continue
            if pool.tenant_limit and pool.hold_if_full(lane):
                continue
            _, _, attempt = waiting = pool.take(lane)
            if attempt.key is not None:
                key = (lane.kind, attempt.key)
                if key in self._keys_held:
                    heappush(self._parked.setdefault(key, []), (attempt.priority, waiting))
                    continue
                self._keys_held.add(key)
            if lane.kind in self._rated:
                self._count_start(lane, now)
            self._start(pool, lane, waiting, now)

    def _start(self, pool: Pool, lane: WaitingLane, waiting: _Waiting, now: float) -> None:
        ready, number, attempt = waiting
        pool.start(lane)
        wait = attempt.pickup
        if now > ready:
            wait = max(wait, now - ready + self._handover)
            if wait > self.longest and wait > attempt.pickup:
                self.longest = wait
        self.waits[attempt.flow].append(wait)
        heappush(self._events, (ready + wait + attempt.ended - attempt.started, _ENDS, number, attempt))

    def _over_rate(self, pool: Pool, lane: WaitingLane, now: float) -> bool:
        """If a rate limit holds the lane, set it or its kind aside until the limit allows a start."""
        if (window := self._windows.get(lane.kind)) and window.opens > now:
            pool.held_kinds.add(lane.kind)
            heappush(self._events, (window.opens, _KIND_ALLOWED, next(self._numbers), (pool, lane.kind)))
            return True
        if (window := self._tenant_windows.get((lane.kind, lane.tenant))) and window.opens > now:
            pool.hold(lane)
            heappush(self._events, (window.opens, _LANE_ALLOWED, next(self._numbers), (pool, lane)))
            return True
        return False

    def _count_start(self, lane: WaitingLane, now: float) -> None:
        if window := self._windows.get(lane.kind):
            window.start(now)
        if lane.tenant and (rates := self._tenant_rates.get(lane.kind)):
            if (subject := (lane.kind, lane.tenant)) not in self._tenant_windows:
                self._tenant_windows[subject] = _Window(rates)
            self._tenant_windows[subject].start(now)


def _pool(queue: Queue | None, threads: int) -> Pool:
    make = FairPool if queue is None or queue.fair else ArrivalPool
    return make(threads, queue.tenant_limit if queue else None)
