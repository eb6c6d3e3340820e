"""Which waiting job gets the next free thread. Workers, `why` and `plan` all take the order from here.

1. The most urgent priority goes first.
2. At that priority, the thread goes to the kind that holds the fewest.
3. Within that kind, it goes to the tenant that holds the fewest of that kind's.
4. Ties go to whoever was served longest ago, and among those never served to whoever has waited longest.
   So that a stream of new tenants cannot starve the others, a newcomer does not pass a tenant that a
   thousand or two have passed already.
5. One tenant's jobs of one kind and priority, a lane, start in the order in which they came due.

The cost of a choice grows with the threads, and not with the number of lanes that wait.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, TypeVar

# An era ends once this many new lanes have been served. Its servings are numbered from a multiple of _ERA.
NEWCOMERS = 1000
_ERA = 2**64


@dataclass(slots=True, eq=False)
class Lane:
    kind: str
    priority: int
    tenant: str  # "" for the jobs that have none.
    head: float  # When its first waiting job came due, in epoch seconds.
    served: float | None = None
    new: bool = True
    waiting: bool = False
    listed: bool = False  # It has an entry in a heap, which it keeps for a while after it stops waiting.


@dataclass(slots=True, eq=False)
class _KindAtPriority:
    kind: str
    priority: int
    served: float
    lanes: list[Any] = field(default_factory=list)
    waiting: int = 0  # How many lanes.
    listed: bool = False


_Party = TypeVar("_Party", Lane, _KindAtPriority)


class Shares:
    """The lanes that wait, in the fair order."""

    def __init__(self) -> None:
        self._priorities: list[int] = []
        self._levels: dict[int, list[Any]] = {}
        self._kinds: dict[tuple[int, str], _KindAtPriority] = {}
        self._kinds_at: Counter[int] = Counter()
        self._kind_served: dict[str, float] = {}
        self._clock = itertools.count(1)
        self._newcomers = 0
        # What the last deal took out of the heaps. It goes back once it is known who was served.
        self._taken_out: list[tuple[list[Any], Lane | _KindAtPriority]] = []
        self._priorities_out: list[int] = []

    def add(self, lane: Lane) -> None:
        if lane.waiting:
            return
        if lane.served is None:
            lane.served = self._never_served(lane)
        kind = self._kinds.get((lane.priority, lane.kind))
        if kind is None:
            served = self._kind_served.get(lane.kind) or self._never_served(lane)
            kind = self._kinds[lane.priority, lane.kind] = _KindAtPriority(lane.kind, lane.priority, served)
        if lane.priority not in self._levels:
            self._levels[lane.priority] = []
            heappush(self._priorities, lane.priority)
        lane.waiting = True
        kind.waiting += 1
        if kind.waiting == 1:
            self._kinds_at[lane.priority] += 1
        if not lane.listed:
            self._list(kind.lanes, lane)
        if not kind.listed:
            self._list(self._levels[lane.priority], kind)

    def remove(self, lane: Lane) -> None:
        if not lane.waiting:
            return
        lane.waiting = False
        kind = self._kinds[lane.priority, lane.kind]
        kind.waiting -= 1
        if not kind.waiting:
            self._kinds_at[lane.priority] -= 1
            if not self._kinds_at[lane.priority]:
                del self._kinds_at[lane.priority]

    def serve(self, lane: Lane) -> None:
        """Record that a lane of the last deal got a thread."""
        self._newcomers += lane.new
        lane.new = False
        now = self._newcomers // NEWCOMERS * _ERA + next(self._clock)
        lane.served = self._kind_served[lane.kind] = now
        if kind := self._kinds.get((lane.priority, lane.kind)):
            kind.served = now

    def rivals(self, lane: Lane) -> tuple[int, int]:
        """How many kinds wait at a waiting lane's priority, and how many tenants of its kind do."""
        return self._kinds_at[lane.priority], self._kinds[lane.priority, lane.kind].waiting

    def deal(
        self,
        by_kind: Mapping[str, int],
        by_tenant: Mapping[tuple[str, str], int],
        kind_may: Callable[[str], bool] = lambda kind: True,
        lane_may: Callable[[Lane], bool] = lambda lane: True,
        weight: Callable[[str, Lane | None], float] = lambda kind, lane: 1,
    ) -> Iterator[Lane]:
        """The lane that each next free thread goes to, as if none of the running jobs ended meanwhile.

        The mappings give the threads held now, by kind and by kind and tenant. The functions say whether a
        kind or a lane can have another. `weight` is how much of a thread each job of a kind, or of one of its
        lanes, stands for. Only the latest deal may be read.
        """
        self._put_back()
        turns: dict[_KindAtPriority, Iterator[Lane]] = {}

        def of_kind(kind: _KindAtPriority) -> Lane | None:
            if not kind_may(kind.kind):
                return None
            if kind not in turns:
                turns[kind] = self._turns(kind.lanes, lane_holds, lane_weight, of_lane)
            return next(turns[kind], None)

        def of_lane(lane: Lane) -> Lane | None:
            return lane if lane_may(lane) else None

        def lane_holds(lane: Lane) -> int:
            return by_tenant.get((lane.kind, lane.tenant), 0)

        def lane_weight(lane: Lane) -> float:
            return weight(lane.kind, lane)

        while self._priorities:
            self._priorities_out.append(priority := heappop(self._priorities))
            yield from self._turns(
                self._levels[priority],
                lambda kind: by_kind.get(kind.kind, 0),
                lambda kind: weight(kind.kind, None),
                of_kind,
            )

    def _turns(
        self,
        heap: list[Any],
        holds: Callable[[_Party], int],
        weight: Callable[[_Party], float],
        offer: Callable[[_Party], Lane | None],
    ) -> Iterator[Lane]:
        """Those that hold nothing go first, straight from the heap. Only the others need sorting."""
        holding: list[Any] = []
        while heap or holding:
            if heap:
                served, tie, party = heappop(heap)
                self._taken_out.append((heap, party))
                if not party.waiting:
                    continue
                if jobs := holds(party):
                    heappush(holding, ((jobs + 0.5) * weight(party), served, tie, jobs, party))
                    continue
            else:
                _, _, tie, jobs, party = heappop(holding)
            if lane := offer(party):
                yield lane
                # Ranked halfway to its next job, or rounding would favour those whose jobs weigh most.
                heappush(holding, ((jobs + 1.5) * weight(party), next(self._clock), tie, jobs + 1, party))

    def _never_served(self, lane: Lane) -> int:
        """Before the servings of this era and the last, in the order of arrival."""
        return (self._newcomers // NEWCOMERS - 1) * _ERA - _ERA // 2 + int(lane.head * 1e6)

    def _list(self, heap: list[Any], party: Lane | _KindAtPriority) -> None:
        party.listed = True
        heappush(heap, (party.served, next(self._clock), party))

    def _put_back(self) -> None:
        for heap, party in self._taken_out:
            if party.waiting:
                heappush(heap, (party.served, next(self._clock), party))
                continue
            party.listed = False
            if isinstance(party, _KindAtPriority):
                for *_, lane in self._kinds.pop((party.priority, party.kind)).lanes:
                    lane.listed = False
        for priority in self._priorities_out:
            if self._levels[priority]:
                heappush(self._priorities, priority)
            else:
                del self._levels[priority]
        self._taken_out.clear()
        self._priorities_out.clear()
