"""Dealing one round trip's threads among the lanes that a group knows."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import Any, cast

from mainline_jobs.fairness import Lane
from mainline_jobs.kinds import Kind
from mainline_jobs.store.claims import Claimed
from mainline_jobs.worker.claiming.lane_discovery import Scout
from mainline_jobs.worker.claiming.lanes import KnownKind, KnownLane, Lanes
from mainline_jobs.worker.claiming.running_counts import Census

# The most lanes that a deal lists in case earlier ones run short.
_SPARE_LANES = 32
QUICK = 0.005


class Deal:
    """It is empty until `share` or `list_oldest` is called."""

    def __init__(self, lanes: Lanes, scout: Scout, tenant_limit: int | None, now: float) -> None:
        self.quotas: dict[KnownLane, int] = {}  # In the order in which the database takes from them.
        self.turns: list[KnownLane] = []  # The lane of each thread, if several have shared them.
        self.kinds_held_until = float("inf")  # When the first kind that was passed over is free again.
        self._lanes = lanes
        self._held_tenants = scout.held_tenants
        self._ceiling = scout.ceiling(now)  # The least urgent priority that may be served.
        self._tenant_limit = tenant_limit
        self._now = now
        self._by_kind: Counter[str] = Counter()
        self._by_lane: dict[tuple[str, str], int] = {}
        self._by_tenant: Counter[str] = Counter()
        self._lag = 0.0  # For how long a claimed job is off its thread, before and after.
        # Those that get no more in this deal.
        self._full_kinds: set[str] = set()
        self._full_lanes: set[Lane] = set()

    def count(self, mine: Collection[Claimed], others: Census) -> None:
        """Take account of the threads that are held."""
        self._by_kind, self._by_lane = others.by_kind.copy(), others.by_lane.copy()
        self._by_kind.update([row.kind for row in mine])
        for name in [(row.kind, row.tenant) for row in mine]:
            self._by_lane[name] = self._by_lane.get(name, 0) + 1
        if self._tenant_limit:
            self._by_tenant.update([row.tenant for row in mine])

    def allow_for_waiting(self, jobs: int, budget: int) -> None:
        """With more jobs than threads, each counts for the part of its time that it spends on one.

        Counted whole, they would start in equal numbers, and the longest would have most of the time.
        """
        self._lag = min(self._lanes.length * max(jobs / budget - 1, 0), 0.018)

    def has_takers(self) -> bool:
        """Whether `share` would give any lane a thread."""
        first = next(self._order(), None)
        return first is not None and first.priority <= self._ceiling

    def share(self, free: int, ahead: int, budget: int, kinds: Mapping[str, Kind]) -> None:
        """In the order of `fairness`."""
        order = self._order()
        for lane in order:
            if lane.priority > self._ceiling:
                return
            if self._lanes.shares.rivals(lane) != (1, 1) or (self._tenant_limit and lane.tenant):
                if not self.quotas:
                    self._take_turns(chain([lane], order), free, free + ahead, budget)
                return
            # Alone at its priority, it gets every thread. The next lane gets those that it leaves.
            self.quotas[lane] = free + ahead
            self._full_lanes.add(lane)
            if lane.deep or kinds[lane.kind].rates or len(self.quotas) >= _SPARE_LANES:
                return

    def list_oldest(self, wanted: int) -> None:
        """The database merges these lanes by age. A last one with no quota stands for those left out."""
        with closing(self._lanes.by_age()) as lanes:
            for lane in lanes:
                if lane.priority > self._ceiling:
                    break
                if self._kind_may(lane.kind) and lane.tenant not in self._held_tenants:
                    self.quotas[lane] = wanted if len(self.quotas) < _SPARE_LANES else 0
                    if not self.quotas[lane]:
                        break

    def _order(self) -> Iterator[KnownLane]:
        order = self._lanes.shares.deal(
            self._by_kind, self._by_lane, self._kind_may, self._lane_may, self._weight
        )
        return cast(Iterator[KnownLane], order)

    def _take_turns(self, order: Iterator[KnownLane], free: int, wanted: int, budget: int) -> None:
        quotas, turns, by_kind, kinds = self.quotas, self.turns, self._by_kind, self._lanes.kinds
        for lane in order:
            if lane.priority > self._ceiling:
                break
            self._ceiling = lane.priority  # Whether its priority has jobs left is known only after the claim.
            slow = not (_is_quick(lane) and _is_quick(kinds[lane.kind]))
            if slow and len(turns) >= free and self._has_its_share(lane, budget):
                continue
            turns.append(lane)
            quotas[lane] = quotas.get(lane, 0) + 1
            by_kind[lane.kind] = by_kind.get(lane.kind, 0) + 1
            if self._tenant_limit:
                self._by_tenant[lane.tenant] += 1
            if len(turns) == wanted:
                break

    def _has_its_share(self, lane: KnownLane, budget: int) -> bool:
        """Jobs that are claimed ahead start unchecked, so slow ones could otherwise take all the threads."""
        kind_count, lane_count = self._lanes.shares.rivals(lane)
        share = -(-budget // kind_count)
        kind = lane.kind
        held = self._by_kind[kind] * self._weight(kind, None)
        if not _is_quick(self._lanes.kinds[kind]) and kind_count > 1 and held >= share:
            self._full_kinds.add(kind)
            return True
        jobs = self._by_lane.get((kind, lane.tenant), 0) + self.quotas.get(lane, 0)
        if not _is_quick(lane) and jobs * self._weight(kind, lane) >= -(-share // lane_count):
            self._full_lanes.add(lane)
            return True
        return False

    def _weight(self, kind: str, lane: Any) -> float:
        length: float = (lane or self._lanes.kinds[kind]).length
        return length / (length + self._lag) if length else 1.0

    def _kind_may(self, kind: str) -> bool:
        until = self._lanes.kinds[kind].held_until
        if until > self._now:
            self.kinds_held_until = min(self.kinds_held_until, until)
            return False
        return kind not in self._full_kinds

    def _lane_may(self, lane: Lane) -> bool:
        if lane in self._full_lanes or lane.tenant in self._held_tenants:
            return False
        return not (self._tenant_limit and lane.tenant and self._by_tenant[lane.tenant] >= self._tenant_limit)


def _is_quick(known: KnownKind | KnownLane) -> bool:
    """One whose length is not known yet counts as slow."""
    return 0 < known.length < QUICK
