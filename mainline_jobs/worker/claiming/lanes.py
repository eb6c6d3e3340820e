"""What a group knows of its queue's lanes. It is only a cache: the database has the last word."""

import itertools
from collections.abc import Generator
from dataclasses import dataclass, field
from heapq import heappop, heappush

from mainline_jobs.fairness import Lane, Shares
from mainline_jobs.store.claims import BEGINNING

# How many lanes of one kind it keeps. Beyond that, tenants take their turns in batches of this size.
MOST = 16_384
# A lane that is held for longer than this many seconds is dropped, for a later look to find again.
_LONGEST_REST = 60.0


@dataclass(slots=True, eq=False)
class KnownLane(Lane):
    resting: bool = False  # It has jobs, but is held until a time.
    deep: bool = False  # The last claim left jobs in it.
    length: float = 0.0  # How long its jobs have run of late, in seconds, or 0 if that is not known.
    ranked_at: float | None = None  # In a queue that is not fair, the head by which it is in line.
    misses: int = 0  # Claims in a row that found its jobs locked by others.


@dataclass(slots=True, eq=False)
class KnownKind:
    lanes: dict[tuple[int, str], KnownLane] = field(default_factory=dict)
    open: set[KnownLane] = field(default_factory=set)
    held_until: float = 0.0
    length: float = 0.0


class Lanes:
    """A lane is open while it is thought to have a job that can start. A closed one is remembered for when it
    was served, and for where its next job can be."""

    def __init__(self, fair: bool) -> None:
        self.fair = fair
        self.kinds: dict[str, KnownKind] = {}
        self.shares = Shares()
        self.open_count = 0
        self.changes = 0  # Counts every opening and closing.
        self.length = 0.0  # How long all of their jobs have run of late.
        self._resting: list[tuple[float, int, KnownLane]] = []
        self._by_age: list[tuple[int, float, int, KnownLane]] = []
        self._ties = itertools.count()

    def kind(self, name: str) -> KnownKind:
        return self.kinds.get(name) or self.kinds.setdefault(name, KnownKind())

    def lane(self, kind: str, priority: int, tenant: str) -> KnownLane:
        known = self.kind(kind)
        lane = known.lanes.get((priority, tenant))
        if lane is None:
            if len(known.lanes) > MOST + 2 * len(known.open):
                known.lanes = {key: one for key, one in known.lanes.items() if one.waiting}
            lane = known.lanes[priority, tenant] = KnownLane(kind, priority, tenant, BEGINNING)
        return lane

    def open(self, lane: KnownLane, job: float, *, first: bool) -> None:
        """It has a job that came due at this time, which may or may not be its `first`."""
        head = job if first else min(job, lane.head)
        if not (lane.waiting or lane.resting):
            lane.head = job  # This ranks a lane that has never been served.
            if self.fair:
                self.shares.add(lane)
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
                self.shares.remove(lane)
            lane.waiting = lane.deep = False
            self.kinds[lane.kind].open.remove(lane)
            self.open_count -= 1
            self.changes += 1

    def note_length(self, kind: str, priority: int, tenant: str, seconds: float) -> None:
        """Moving averages, which are the longer the more jobs they mix."""
        self.length += (seconds - self.length) / (64 if self.length else 1)
        known = self.kinds[kind]
        known.length += (seconds - known.length) / (16 if known.length else 1)
        if lane := known.lanes.get((priority, tenant)):
            lane.length += (seconds - lane.length) / (4 if lane.length else 1)

    def close_kind(self, name: str, from_priority: float = float("-inf")) -> None:
        for lane in [lane for lane in self.kind(name).open if lane.priority >= from_priority]:
            self.close(lane)

    def rest(self, lane: KnownLane, seconds: float, now: float) -> None:
        self.close(lane)
        if not lane.resting and 0 <= seconds < _LONGEST_REST:
            lane.resting = True
            heappush(self._resting, (now + seconds, next(self._ties), lane))

    def end_rests(self, now: float) -> None:
        while self._resting and self._resting[0][0] <= now:
            rested = heappop(self._resting)[2]
            rested.resting = False
            self.open(self.lane(rested.kind, rested.priority, rested.tenant), rested.head, first=False)

    def forget_holds(self) -> None:
        for *_, lane in self._resting:
            lane.resting = False
        self._resting.clear()
        for kind in self.kinds.values():
            kind.held_until = 0.0

    def next_rest_end(self) -> float:
        return self._resting[0][0] if self._resting else float("inf")

    def in_play(self, most: int) -> list[KnownLane] | None:
        """The lanes that are open or resting, if there are only a few."""
        if self.open_count + len(self._resting) > most:
            return None
        resting = [lane for *_, lane in self._resting]
        return resting + [lane for kind in self.kinds.values() for lane in kind.open]

    def by_age(self) -> Generator[KnownLane, None, None]:
        """For a queue that is not fair, the open lanes in the order of their first jobs."""
        seen: dict[KnownLane, None] = {}
        try:
            while self._by_age:
                _, head, _, lane = heappop(self._by_age)
                if lane.waiting and lane.head == head and lane not in seen:
                    seen[lane] = None
                    yield lane
        finally:
            for lane in seen:
                heappush(self._by_age, (lane.priority, lane.head, next(self._ties), lane))
