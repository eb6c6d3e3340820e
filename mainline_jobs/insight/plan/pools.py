"""A queue's threads in a replay, and the order in which its lanes get them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Any, cast

from mainline_jobs.fairness import FairOrder, Lane


@dataclass(slots=True, eq=False)
class WaitingLane(Lane):
    jobs: list[Any] = field(default_factory=list)  # A heap of tuples that start with a time and a number.
    held: bool = False  # Whether one of its tenant's limits stops it for now.


class Pool(ABC):
    """One queue's threads, across all of its workers, and the jobs that wait for them."""

    def __init__(self, threads: int, tenant_limit: int | None) -> None:
        self.free = threads
        self.tenant_limit = tenant_limit
        self.open_lanes = 0  # How many lanes have jobs and are not held.
        self.held_kinds: set[str] = set()  # The kinds that a rate limit stops for now.
        self._lanes: dict[tuple[str, int, str], WaitingLane] = {}
        self._by_kind: defaultdict[str, int] = defaultdict(int)
        self._by_lane: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._by_tenant: defaultdict[str, int] = defaultdict(int)
        self._at_limit: defaultdict[str, list[WaitingLane]] = defaultdict(list)

    def lane(self, kind: str, priority: int, tenant: str, now: float) -> WaitingLane:
        lane = self._lanes.get((kind, priority, tenant))
        if lane is None:
            lane = self._lanes[kind, priority, tenant] = WaitingLane(kind, priority, tenant, now)
        return lane

    def put(self, lane: WaitingLane, job: tuple[float, int, Any]) -> None:
        heappush(lane.jobs, job)
        if not lane.held and lane.jobs[0] is job:
            self.open_lanes += len(lane.jobs) == 1
            self._offer(lane)

    def take(self, lane: WaitingLane) -> Any:
        job = heappop(lane.jobs)
        if lane.jobs:
            self._offer(lane)
        else:
            self.open_lanes -= 1
            self._withdraw(lane)
        return job

    def start(self, lane: WaitingLane) -> None:
        self.free -= 1
        self._by_kind[lane.kind] += 1
        self._by_lane[lane.kind, lane.tenant] += 1
        if self.tenant_limit:
            self._by_tenant[lane.tenant] += 1

    def end(self, kind: str, tenant: str) -> None:
        self.free += 1
        self._by_kind[kind] -= 1
        self._by_lane[kind, tenant] -= 1
        if self.tenant_limit:
            self._by_tenant[tenant] -= 1
            for lane in self._at_limit.pop(tenant, ()):
                self.resume(lane)

    def hold_if_full(self, lane: WaitingLane) -> bool:
        if lane.tenant and self._by_tenant[lane.tenant] == self.tenant_limit:
            self.hold(lane)
            self._at_limit[lane.tenant].append(lane)
        return lane.held

    def hold(self, lane: WaitingLane) -> None:
        lane.held = True
        self.open_lanes -= 1
        self._withdraw(lane)

    def resume(self, lane: WaitingLane) -> None:
        lane.held = False
        self.open_lanes += 1
        self._offer(lane)

    @abstractmethod
    def next_lane(self) -> WaitingLane | None:
        """Return the lane whose turn it is, leaving out the kinds that are held."""

    @abstractmethod
    def _offer(self, lane: WaitingLane) -> None:
        """Tell the ordering that the lane may start jobs, and may have a new first job."""

    @abstractmethod
    def _withdraw(self, lane: WaitingLane) -> None: ...


class FairPool(Pool):
    """A pool that starts jobs in the order of fairness.py."""

    def __init__(self, threads: int, tenant_limit: int | None) -> None:
        super().__init__(threads, tenant_limit)
        self._order = FairOrder()
        self._last: WaitingLane | None = None

    def next_lane(self) -> WaitingLane | None:
        # With one open lane there is nothing to choose. That is the usual case, so it skips the ordering.
        if not (self.open_lanes == 1 and self._last and self._last.waiting and not self.held_kinds):
            turns = self._order.turns(self._by_kind, self._by_lane, self._kind_may)
            self._last = cast(WaitingLane | None, next(turns, None))
        return self._last

    def start(self, lane: WaitingLane) -> None:
        super().start(lane)
        self._order.serve(lane)

    def _kind_may(self, kind: str) -> bool:
        return kind not in self.held_kinds

    def _offer(self, lane: WaitingLane) -> None:
        self._order.add(lane)

    def _withdraw(self, lane: WaitingLane) -> None:
        self._order.remove(lane)


class ArrivalPool(Pool):
    """A pool for a queue with `fair=False`, which starts the oldest job of the most urgent priority."""

    def __init__(self, threads: int, tenant_limit: int | None) -> None:
        super().__init__(threads, tenant_limit)
        # For each kind, a heap of its lanes by their first jobs. An entry may be out of date.
        self._heads: defaultdict[str, list[tuple[int, Any, int, WaitingLane]]] = defaultdict(list)
        self._numbers = count()

    def next_lane(self) -> WaitingLane | None:
        firsts = []
        for kind, heads in list(self._heads.items()):
            while heads and not _is_current(heads[0][1], heads[0][3]):
                heappop(heads)
            if not heads:
                del self._heads[kind]
            elif kind not in self.held_kinds:
                firsts.append(heads[0])
        return min(firsts)[3] if firsts else None

    def _offer(self, lane: WaitingLane) -> None:
        heappush(self._heads[lane.kind], (lane.priority, lane.jobs[0], next(self._numbers), lane))

    def _withdraw(self, lane: WaitingLane) -> None:
        """Do nothing, since `next_lane` drops the lane's entry when it reaches the top of the heap."""


def _is_current(job: object, lane: WaitingLane) -> bool:
    return not lane.held and bool(lane.jobs) and lane.jobs[0] is job
