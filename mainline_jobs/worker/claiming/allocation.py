"""Giving one trip's threads to the open lanes. The result is a quota of jobs for each lane.

`fairness` says whose turn it is. This module tells it who holds threads now, and who may have no more.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import chain
from math import ceil, inf
from typing import cast

from mainline_jobs.fairness import Lane, threads_held
from mainline_jobs.kinds import Kind
from mainline_jobs.store.claims import Claimed
from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.lanes import KnownLane, Lanes
from mainline_jobs.worker.claiming.running_counts import RunningCounts


class Allocation:
    """One trip's quotas. There are none until `share_fairly` or `list_oldest` is called."""

    def __init__(self, lanes: Lanes, priority_limit: float, now: float) -> None:
        self.quotas: dict[KnownLane, int] = {}  # In the order in which the database takes from them.
        self.turns: list[KnownLane] = []  # If lanes took turns, the lane of each job.
        self.next_kind_at = inf  # When the first kind that was passed over may start jobs again.
        self._lanes = lanes
        self._priority_limit = priority_limit
        self._tenant_limit = lanes.tenant_limit
        self._now = now
        # The jobs that are claimed already. `_by_kind` and `_by_tenant` go on to count this trip's too.
        self._by_kind: Counter[str] = Counter()
        self._by_kind_and_tenant: Counter[tuple[str, str]] = Counter()
        self._by_tenant: Counter[str] = Counter()
        self._wait = 0.0  # How long a claimed job waits for a thread.
        # The kinds and lanes that get no more jobs in this trip.
        self._full_kinds: set[str] = set()
        self._full_lanes: set[Lane] = set()

    def count_claimed(self, mine: Collection[Claimed], others: RunningCounts) -> None:
        self._by_kind, self._by_kind_and_tenant = others.by_kind.copy(), others.by_lane.copy()
        self._by_kind.update([row.kind for row in mine])
        self._by_kind_and_tenant.update([(row.kind, row.tenant) for row in mine])
        if self._tenant_limit:
            self._by_tenant.update([row.tenant for row in mine])

    def allow_for_prefetch(self, jobs: int, budget: int) -> None:
        """Weigh each job by the part of its claim that it will spend on a thread, and not waiting for one.

        Prefetched jobs start with no further check, so they must be claimed in the right proportions. If each
        counted as a whole thread, short and long jobs would start in equal numbers, and the long ones would
        get most of the time. The wait is estimated from the number of claimed `jobs`, so the shares stay the
        same however many are prefetched.
        """
        self._wait = min(self._lanes.length * max(jobs / budget - 1, 0), tuning.HAND_BACK_AFTER)

    def can_start_any(self) -> bool:
        first = next(self._turns(), None)
        return first is not None and first.priority <= self._priority_limit

    def share_fairly(self, free: int, ahead: int, budget: int, kinds: Mapping[str, Kind]) -> None:
        """Allocate `free` jobs to the free threads, and `ahead` more to prefetch."""
        turns = self._turns()
        for lane in turns:
            if lane.priority > self._priority_limit:
                return
            if self._lanes.order.rivals(lane) != (1, 1) or (self._tenant_limit and lane.tenant):
                if not self.quotas:
                    self._take_turns(chain([lane], turns), free, free + ahead, budget)
                return
            # A lane that is alone at its priority gets every thread. If it may run short, list the next too.
            self.quotas[lane] = free + ahead
            self._full_lanes.add(lane)
            if lane.has_backlog or kinds[lane.kind].rates or len(self.quotas) >= tuning.SPARE_LANES:
                return

    def list_oldest(self, wanted: int) -> None:
        """For a queue that is not fair. `in_arrival_order` in claim.sql takes the oldest jobs of these lanes.

        If some lanes are left out, the first of them is listed with no quota, to mark where the claim must
        stop.
        """
        with closing(self._lanes.by_age()) as lanes:
            for lane in lanes:
                if lane.priority > self._priority_limit:
                    break
                if self._kind_may(lane.kind) and lane.tenant not in self._lanes.full_tenants:
                    self.quotas[lane] = wanted if len(self.quotas) < tuning.SPARE_LANES else 0
                    if not self.quotas[lane]:
                        break

    def _turns(self) -> Iterator[KnownLane]:
        order = self._lanes.order
        turns = order.turns(
            self._by_kind, self._by_kind_and_tenant, self._kind_may, self._lane_may, self._weight
        )
        return cast(Iterator[KnownLane], turns)

    def _take_turns(self, turns: Iterator[KnownLane], free: int, wanted: int, budget: int) -> None:
        for lane in turns:
            if lane.priority > self._priority_limit:
                break
            # Serve one priority only, since only the claim will show whether it has jobs left.
            self._priority_limit = lane.priority
            if len(self.turns) >= free and self._has_its_share(lane, budget):
                continue
            self.turns.append(lane)
            self.quotas[lane] = self.quotas.get(lane, 0) + 1
            self._by_kind[lane.kind] = self._by_kind.get(lane.kind, 0) + 1
            if self._tenant_limit:
                self._by_tenant[lane.tenant] += 1
            if len(self.turns) == wanted:
                break

    def _has_its_share(self, lane: KnownLane, budget: int) -> bool:
        """Whether the lane or its kind has jobs enough for an even share of the threads.

        A prefetched job takes the next free thread unchecked, so long ones could otherwise take every thread.
        """
        kind = lane.kind
        if not (kind_jobs := self._by_kind.get(kind)):
            return False
        kind_count, lane_count = self._lanes.order.rivals(lane)
        share = ceil(budget / kind_count)
        if kind_count > 1 and threads_held(kind_jobs, self._weight(kind, None)) >= share:
            self._full_kinds.add(kind)
            return True
        jobs = self._by_kind_and_tenant.get((kind, lane.tenant), 0) + self.quotas.get(lane, 0)
        if jobs and threads_held(jobs, self._weight(kind, lane)) >= ceil(share / lane_count):
            self._full_lanes.add(lane)
            return True
        return False

    def _weight(self, kind: str, lane: Lane | None) -> float:
        """How much of a thread one job of the lane, or else of the kind, stands for."""
        length = lane.length if isinstance(lane, KnownLane) else self._lanes.kinds[kind].length
        return length / (length + self._wait) if length else 1.0

    def _kind_may(self, kind: str) -> bool:
        until = self._lanes.kinds[kind].stopped_until
        if until > self._now:
            self.next_kind_at = min(self.next_kind_at, until)
            return False
        return kind not in self._full_kinds

    def _lane_may(self, lane: Lane) -> bool:
        if lane in self._full_lanes or lane.tenant in self._lanes.full_tenants:
            return False
        if not (self._tenant_limit and lane.tenant):
            return True
        return self._by_tenant[lane.tenant] < self._lanes.own_limits.get(lane.tenant, self._tenant_limit)
