"""Which waiting job gets the next free thread. Workers, `why` and `plan` all take the order from here.

A lane is one tenant's ready jobs of one kind and priority.

1. The most urgent priority goes first. See `FairOrder.turns`.
2. At that priority, the thread goes to the kind that holds the fewest. See `FairOrder._take_turns`.
3. Within that kind, it goes to the tenant that runs the fewest jobs of that kind, by the same method.
4. Ties go to whoever was served longest ago. Those never served go first, by the age of their first job.
   For a kind, that is the first job of the lane that was found first.
   See `FairOrder.serve` and `FairOrder._initial_rank`.
5. A lane's jobs start in the order in which they came due. See `pick` in claim.sql.

`Rules` in tests/test_fairness.py says the same in a few slow lines. Here the cost of a choice does not grow
with the number of lanes that wait. docs/internals.md lists what else to edit when the order changes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, TypeVar

# So that a stream of new tenants cannot starve the others, time is divided into eras, in each of which this
# many new lanes are served. A new lane goes ahead only of those that were served in this era or the last,
# so a lane that has been served is overtaken by about twice this many at most.
NEWCOMERS = 1000
_ERA = 2**64  # An era's turns are numbered from a multiple of this.


@dataclass(slots=True, eq=False)
class Lane:
    kind: str
    priority: int
    tenant: str  # "" for the jobs that have none.
    head: float  # When its first waiting job came due, in epoch seconds.
    # The number of its last turn, or else its `_initial_rank`. The lower number wins a tie.
    served: float | None = None
    new: bool = True  # Whether it has never been served.
    waiting: bool = False
    in_heap: bool = False  # It may stay there after it stops waiting, until it comes to the top.


@dataclass(slots=True, eq=False)
class _KindAtPriority:
    kind: str
    priority: int
    served: float
    lanes: list[Any] = field(default_factory=list)  # A heap, by `served`.
    waiting: int = 0  # The number of its lanes that are waiting.
    in_heap: bool = False


# Kinds take turns at a priority in the same way as lanes do within a kind.
_Rival = TypeVar("_Rival", bound=Lane | _KindAtPriority)


def threads_held(jobs: int, weight: float) -> float:
    """Return the rank of a kind or a lane that has `jobs` jobs, each of which counts as `weight` threads.

    Half of its next job counts too. Otherwise rounding would favour whoever has the heaviest jobs.
    """
    return (jobs + 0.5) * weight


class FairOrder:
    """The lanes that wait. Ask for `turns`, and then call `serve` for each turn that got a job."""

    def __init__(self) -> None:
        self._priorities: list[int] = []  # A heap.
        self._kinds_at: dict[int, list[Any]] = {}  # For each priority, a heap of its kinds, by `served`.
        self._kinds: dict[tuple[int, str], _KindAtPriority] = {}
        self._kinds_waiting_at: Counter[int] = Counter()
        self._kind_served: dict[str, float] = {}
        self._clock = itertools.count(1)
        self._newcomers = 0
        # The entries that the last `turns` popped. The next call pushes them back, with their new ranks.
        self._taken_out: list[tuple[list[Any], Lane | _KindAtPriority]] = []
        self._priorities_out: list[int] = []

    def turns(
        self,
        by_kind: Mapping[str, int],
        by_kind_and_tenant: Mapping[tuple[str, str], int],
        kind_may: Callable[[str], bool] = lambda kind: True,
        lane_may: Callable[[Lane], bool] = lambda lane: True,
        weight: Callable[[str, Lane | None], float] = lambda kind, lane: 1,
    ) -> Iterator[Lane]:
        """The lane that each next free thread goes to, as if no job ended and no lane ran out meanwhile.

        The mappings count the jobs that are running, by kind and by kind and tenant. `kind_may` and
        `lane_may` say who can have another. `weight` is how much of a thread one job of a kind, or of one of
        its lanes, stands for, which is 1 unless jobs are prefetched. Only the latest result may be read.
        """
        self._put_back()
        within: dict[_KindAtPriority, Iterator[Lane]] = {}

        def running_of(kind: _KindAtPriority) -> int:
            return by_kind.get(kind.kind, 0)

        def running_in(lane: Lane) -> int:
            return by_kind_and_tenant.get((lane.kind, lane.tenant), 0)

        def kind_weight(kind: _KindAtPriority) -> float:
            return weight(kind.kind, None)

        def lane_weight(lane: Lane) -> float:
            return weight(lane.kind, lane)

        def if_allowed(lane: Lane) -> Lane | None:
            return lane if lane_may(lane) else None

        def next_lane_of(kind: _KindAtPriority) -> Lane | None:
            if not kind_may(kind.kind):
                return None
            if kind not in within:
                within[kind] = self._take_turns(kind.lanes, running_in, lane_weight, if_allowed)
            return next(within[kind], None)

        while self._priorities:
            self._priorities_out.append(priority := heappop(self._priorities))
            yield from self._take_turns(self._kinds_at[priority], running_of, kind_weight, next_lane_of)

    def _take_turns(
        self,
        heap: list[Any],
        running: Callable[[_Rival], int],
        weight: Callable[[_Rival], float],
        next_lane: Callable[[_Rival], Lane | None],
    ) -> Iterator[Lane]:
        """Give each turn to the rival that holds the fewest threads, until `next_lane` has none for any.

        Rivals that hold none go first, straight from `heap`, which has them by when they were served. So only
        the few that hold threads need to be ranked, in `holders`.
        """
        holders: list[Any] = []
        while heap or holders:
            if heap:
                served, push_order, rival = heappop(heap)
                self._taken_out.append((heap, rival))
                if not rival.waiting:
                    continue
                if jobs := running(rival):
                    heappush(holders, (threads_held(jobs, weight(rival)), served, push_order, jobs, rival))
                    continue
            else:
                _, _, push_order, jobs, rival = heappop(holders)
            if lane := next_lane(rival):
                yield lane
                jobs += 1
                heappush(holders, (threads_held(jobs, weight(rival)), self._now(), push_order, jobs, rival))

    def serve(self, lane: Lane) -> None:
        """Record that one of the last `turns` got a job. Its lane and kind now lose ties at its priority."""
        self._newcomers += lane.new
        lane.new = False
        now = self._now()
        lane.served = self._kind_served[lane.kind] = now
        if kind := self._kinds.get((lane.priority, lane.kind)):
            kind.served = now

    def _now(self) -> int:
        """The rank of a turn that is given now, which is higher than that of every earlier turn."""
        return self._newcomers // NEWCOMERS * _ERA + next(self._clock)

    def _initial_rank(self, lane: Lane) -> int:
        """A number below those of this era's turns and the last's, which is lower for an older job."""
        return (self._newcomers // NEWCOMERS - 1) * _ERA - _ERA // 2 + int(lane.head * 1e6)

    def add(self, lane: Lane) -> None:
        if lane.waiting:
            return
        if lane.served is None:
            lane.served = self._initial_rank(lane)
        kind = self._kinds.get((lane.priority, lane.kind))
        if kind is None:
            served = self._kind_served.get(lane.kind) or self._initial_rank(lane)
            kind = self._kinds[lane.priority, lane.kind] = _KindAtPriority(lane.kind, lane.priority, served)
        if lane.priority not in self._kinds_at:
            self._kinds_at[lane.priority] = []
            heappush(self._priorities, lane.priority)
        lane.waiting = True
        kind.waiting += 1
        if kind.waiting == 1:
            self._kinds_waiting_at[lane.priority] += 1
        if not lane.in_heap:
            self._push(kind.lanes, lane)
        if not kind.in_heap:
            self._push(self._kinds_at[lane.priority], kind)

    def remove(self, lane: Lane) -> None:
        if not lane.waiting:
            return
        lane.waiting = False
        kind = self._kinds[lane.priority, lane.kind]
        kind.waiting -= 1
        if not kind.waiting:
            self._kinds_waiting_at[lane.priority] -= 1
            if not self._kinds_waiting_at[lane.priority]:
                del self._kinds_waiting_at[lane.priority]

    def rivals(self, lane: Lane) -> tuple[int, int]:
        """How many kinds wait at a waiting lane's priority, and how many tenants of its kind do."""
        return self._kinds_waiting_at[lane.priority], self._kinds[lane.priority, lane.kind].waiting

    def _push(self, heap: list[Any], rival: Lane | _KindAtPriority) -> None:
        rival.in_heap = True
        heappush(heap, (rival.served, next(self._clock), rival))

    def _put_back(self) -> None:
        for heap, rival in self._taken_out:
            if rival.waiting:
                heappush(heap, (rival.served, next(self._clock), rival))
                continue
            rival.in_heap = False
            if isinstance(rival, _KindAtPriority):
                for *_, lane in self._kinds.pop((rival.priority, rival.kind)).lanes:
                    lane.in_heap = False
        for priority in self._priorities_out:
            if self._kinds_at[priority]:
                heappush(self._priorities, priority)
            else:
                del self._kinds_at[priority]
        self._taken_out.clear()
        self._priorities_out.clear()
