"""What a group knows of its queue's lanes. It is only a cache: the database has the last word.

- An open lane is thought to have a job that can start. Only open lanes are given threads.
- A resting lane has jobs that cannot start until a known time, when it opens again.
- A closed lane is empty or paused. It is remembered for when it was last served, and where its jobs ended.
"""

import itertools
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf

from mainline_jobs.fairness import FairOrder, Lane
from mainline_jobs.store.claims import BEGINNING
from mainline_jobs.worker.claiming import tuning


@dataclass(slots=True, eq=False)
class KnownLane(Lane):
    """A lane with what the group has learnt of it. It is open while `waiting` is set."""

    resting: bool = False
    has_backlog: bool = False  # The last claim took some of its jobs and left others.
    length: float = 0.0  # How long its recent jobs ran, in seconds, or 0 if that is not known.
    ranked_at: float | None = None  # In a queue that is not fair, the head under which it is in the heap.
    locked_rest: float = 0.0  # How long it last rested because another transaction had locked its jobs.


@dataclass(slots=True, eq=False)
class KnownKind:
    lanes: dict[tuple[int, str], KnownLane] = field(default_factory=dict)  # By priority and tenant.
    open: set[KnownLane] = field(default_factory=set)
    stopped_until: float = 0.0  # By a rate or a named limit, or for ever by a pause.
    length: float = 0.0


class Lanes:
    def __init__(self, fair: bool, tenant_limit: int | None = None) -> None:
        self.fair = fair
        # This is infinite if the queue declares no limit but some tenant has one of its own.
        self.tenant_limit: float | None = tenant_limit
        self.own_limits: dict[str, int] = {}  # The own limits of the tenants in the last request.
        self.kinds: defaultdict[str, KnownKind] = defaultdict(KnownKind)
        self.order = FairOrder()
        self.open_count = 0
        self.changes = 0  # It grows whenever the group learns something that could change its next plan.
        self.length = 0.0  # How long the recent jobs of all lanes ran.
        # Tenants at their limit. Their lanes stay open, and are passed over until a job of theirs ends here.
        self.full_tenants: set[str] = set()
        self._resting: list[tuple[float, int, KnownLane]] = []
        self._by_age: list[tuple[int, float, int, KnownLane]] = []
        self._ties = itertools.count()

    def lane(self, kind: str, priority: int, tenant: str) -> KnownLane:
        """Return the lane, and create it if it is new. Closed lanes are forgotten once there are too many."""
        known = self.kinds[kind]
        lane = known.lanes.get((priority, tenant))
        if lane is None:
            if len(known.lanes) > tuning.MOST_LANES + 2 * len(known.open):
                known.lanes = {key: one for key, one in known.lanes.items() if one.waiting}
            lane = known.lanes[priority, tenant] = KnownLane(kind, priority, tenant, BEGINNING)
        return lane

    def open(self, lane: KnownLane, run_at: float, *, first: bool) -> None:
        """The lane has a job that came due at `run_at`. Unless that is its `first`, it may have older."""
        head = run_at if first else min(run_at, lane.head)
        if not (lane.waiting or lane.resting):
            lane.head = run_at  # The fair order ranks a lane that has never been served by this.
            if self.fair:
                self.order.add(lane)
            lane.waiting, lane.ranked_at = True, None
            self.kinds[lane.kind].open.add(lane)
            self.open_count += 1
            self.changes += 1
        lane.head = head
        if head != lane.ranked_at and lane.waiting and not self.fair:
            lane.ranked_at = head
            heappush(self._by_age, (lane.priority, head, next(self._ties), lane))

    def close(self, lane: KnownLane) -> None:
        if lane.waiting:
            if self.fair:
                self.order.remove(lane)
            lane.waiting = lane.has_backlog = False
            self.kinds[lane.kind].open.remove(lane)
            self.open_count -= 1
            self.changes += 1

    def stop(
        self, lane: KnownLane, head: float, wait: float, whole_kind: bool, runs_here: bool, now: float
    ) -> None:
        """A pause or a limit stops the lane for `wait` seconds, or for an unknown time if that is negative.

        `runs_here` says that the queue has a tenant limit, and that this group has a job of the lane's
        tenant.
        """
        kind = self.kinds[lane.kind]
        if whole_kind and wait < 0:
            kind.stopped_until = inf
            for one in list(kind.open):
                self.close(one)
        elif whole_kind:
            kind.stopped_until = now + wait
            self.open(lane, head, first=True)
        elif wait < 0 and runs_here:
            self.full_tenants.add(lane.tenant)
            self.open(lane, head, first=True)
        else:
            self.rest(lane, head, wait, now)

    def rest(self, lane: KnownLane, head: float, seconds: float, now: float) -> None:
        """Close the lane, and open it again after `seconds` if that is known and not too long."""
        lane.head = head
        self.close(lane)
        if not lane.resting and 0 <= seconds < tuning.LONGEST_REST:
            lane.resting = True
            heappush(self._resting, (now + seconds, next(self._ties), lane))

    def end_rests(self, now: float) -> None:
        while self._resting and self._resting[0][0] <= now:
            rested = heappop(self._resting)[2]
            rested.resting = False
            self.open(self.lane(rested.kind, rested.priority, rested.tenant), rested.head, first=False)

    def next_rest_end(self) -> float:
        return self._resting[0][0] if self._resting else inf

    def forget_stops(self) -> None:
        for *_, lane in self._resting:
            lane.resting = False
        self._resting.clear()
        self.full_tenants.clear()
        for kind in self.kinds.values():
            kind.stopped_until = 0.0

    def note_length(self, kind: str, priority: int, tenant: str, seconds: float) -> None:
        """Add a job's running time to the moving averages of its lane, its kind and the group."""
        known = self.kinds[kind]
        for one in (self, known, known.lanes.get((priority, tenant))):
            if one is not None:
                one.length += (seconds - one.length) / (tuning.AVERAGED_JOBS if one.length else 1)

    def open_or_resting(self, most: int) -> list[KnownLane] | None:
        """Return the open and resting lanes, or None if there are more than `most`."""
        if self.open_count + len(self._resting) > most:
            return None
        resting = [lane for *_, lane in self._resting]
        return resting + [lane for kind in self.kinds.values() for lane in kind.open]

    def by_age(self) -> Generator[KnownLane, None, None]:
        """Yield the open lanes by priority and then by head, for a queue that is not fair.

        The caller must close the generator, which puts the lanes back in the heap.
        """
        seen: dict[KnownLane, None] = {}
        try:
            while self._by_age:
                _, head, _, lane = heappop(self._by_age)
                if lane.waiting and lane.head == head and lane not in seen:  # Otherwise the entry is stale.
                    seen[lane] = None
                    yield lane
        finally:
            for lane in seen:
                heappush(self._by_age, (lane.priority, lane.head, next(self._ties), lane))
