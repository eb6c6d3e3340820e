"""What a group asks for in each trip to the database, and what it learns from the answer.

`request` gives the free threads to the lanes that the group knows of, and says what to look for. `trip` in
claim.sql carries that out, as far as jobs and limits allow. `learn` then brings the lanes up to date.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from mainline_jobs.kinds import Kind
from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store.claims import BEGINNING, Claimed, Look, Report, Request, lane_name
from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.allocation import Allocation
from mainline_jobs.worker.claiming.lane_discovery import LaneDiscovery
from mainline_jobs.worker.claiming.lanes import KnownLane, Lanes
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LookBack
from mainline_jobs.worker.claiming.running_counts import RunningCounts


class Planner:
    def __init__(self, queue: Queue, kinds: Mapping[str, Kind]) -> None:
        self._queue = queue
        self._kinds = kinds
        self._lanes = Lanes(queue.fair, queue.tenant_limit)
        self._discovery = LaneDiscovery(queue.name, kinds, self._lanes)
        self._others = RunningCounts()
        self._start_over = self._has_news = False
        self._surprised = False  # The last trip's look found an unexpected lane, and so it claimed nothing.
        self._last_served: KnownLane | None = None
        # For each kind met so far whose named limit has a concurrency, that limit's name.
        self._limit_of_kind: dict[str, str] = {}
        # Every trip releases the jobs on hold that have come due. These say where that scan starts.
        self._release_look_back = LookBack(*tuning.LATE_COMMITS, share=tuning.SCAN_SHARE / 8)
        self._release_span = EVERYTHING
        self._released_until = BEGINNING
        # These describe the request that is under way.
        self._allocation = Allocation(self._lanes, inf, 0.0)
        self._tenants_here: set[str] = set()
        self._changes_before = 0
        self._asked_at = 0.0
        # Set when the request only counts other workers' jobs. It must then carry no outcomes: if a group
        # gave up its threads in one trip and took them again in the next, other workers would count them as
        # free meanwhile.
        self.only_counting = False

    def start_over(self) -> None:
        """Make the next trip scan everything, as after a rescue. Any thread may call this."""
        self._start_over = True

    def note_news(self) -> None:
        """Bring the next look forward, since a job has arrived. Any thread may call this."""
        self._has_news = True

    def note_ends(self, ends: Iterable[tuple[Claimed, Outcome]]) -> None:
        """Learn from jobs that have ended. Call this before the request that carries their outcomes."""
        lanes = self._lanes
        compete = lanes.open_count > 1 or lanes.full_tenants
        for row, outcome in ends:
            if outcome.ending in ("returned", "interrupted"):
                lanes.open(lanes.lane(row.kind, row.priority, row.tenant), row.run_at, first=False)
            if self._limit_of_kind and (limit := self._limit_of_kind.get(row.kind)):
                for kind in (kind for kind, name in self._limit_of_kind.items() if name == limit):
                    lanes.kinds[kind].stopped_until = 0.0  # The limit now has room for another job.
            if compete:
                lanes.full_tenants.discard(row.tenant)
                if outcome.started and outcome.ended:
                    lanes.note_length(row.kind, row.priority, row.tenant, outcome.ended - outcome.started)

    def request(self, bare: Request, held: Iterable[Claimed], budget: int, now: float) -> Request:
        """Fill in a request that says how many jobs are wanted. `held` are the group's other claims."""
        queue, lanes, others = self._queue, self._lanes, self._others
        if self._start_over:
            self._start_over = False
            self._discovery.start_over()
            self._release_look_back.scan_everything_next()
        if self._has_news:
            self._has_news = False
            self._discovery.look_sooner()
        self._release_span = self._release_look_back.span(now) or self._release_look_back.shortest
        held_since = max(self._released_until - self._release_span, BEGINNING)
        just_counted, self.only_counting = self.only_counting, False
        if not (bare.free or bare.ahead):
            return bare._replace(held_since=held_since)

        lanes.end_rests(now)
        limited = queue.fleet_limit is not None or lanes.tenant_limit is not None
        compete = lanes.open_count > 1 or lanes.tenant_limit is not None
        mine = list(held) if compete or limited else []  # Only if needed, since there may be thousands.
        self._tenants_here = {row.tenant for row in mine} if lanes.tenant_limit else set()
        free = bare.free
        if queue.fleet_limit is not None:
            # Plan for as many as the limit is likely to allow, or the first lane would get all of those.
            free = min(free, max(queue.fleet_limit - len(mine) - others.total, 1))
        count = others.due(now) if limited or queue.fair else None

        allocation = Allocation(lanes, self._discovery.priority_limit(now), now)
        if not queue.fair:
            allocation.list_oldest(free + bare.ahead)
        # Never count twice in a row, since in a busy process every count may be stale by the next trip.
        elif count and others.is_stale(now) and lanes.open_count > 1 and not just_counted:
            self.only_counting = allocation.can_start_any()
        else:
            if compete:
                allocation.count_claimed(mine, others)
                if bare.ahead:
                    allocation.allow_for_prefetch(len(mine) + free + bare.ahead, budget)
            allocation.share_fairly(free, bare.ahead, budget, self._kinds)
        quotas = allocation.quotas

        idle = not self.only_counting and (sum(quotas.values()) < free or not lanes.open_count)
        # If the last look stopped the claim, this one must not, or a stream of new lanes could stop every
        # claim.
        look = self._discovery.look(now, idle=idle, careful=not self._surprised)
        if look and not lanes.open_count and (guess := self._guess(look)):
            quotas[guess] = free + bare.ahead

        self._allocation, self._changes_before, self._asked_at = allocation, lanes.changes, now
        kinds = [lane.kind for lane in quotas]
        rates = {name: rules for name in set(kinds) if (rules := self._kinds[name].rates)}
        self._limit_of_kind |= {name: one.limit for name in rates for one in rates[name] if not one.seconds}
        return bare._replace(
            free=free,
            fair=queue.fair,
            fleet_limit=queue.fleet_limit,
            tenant_limit=queue.tenant_limit,
            tenants_here=list(self._tenants_here),
            rates=rates,
            kinds=kinds,
            priorities=[lane.priority for lane in quotas],
            tenants=[lane.tenant for lane in quotas],
            heads=[lane.head for lane in quotas],
            quotas=list(quotas.values()),
            held_since=held_since,
            running_since=others.since,
            running_before=others.before,
            running_age=others.age(now),
            census=count,
            shared=limited or compete,
            look=look,
        )

    def learn(self, request: Request, rows: Sequence[Claimed], report: Report, now: float) -> float:
        """Update the lanes from a report. Returns when the next trip is due if threads are still idle."""
        discovery, lanes, releases = self._discovery, self._lanes, self._release_look_back
        releases.note(self._release_span, report["held_seconds"], now)
        # If the trip left some due jobs on hold, the next scan starts from the same place.
        self._released_until = request.held_since + releases.shortest if report["behind"] else report["began"]
        if report["census"]:
            self._others.learn(request.census, report["census"], self._asked_at, now)
        if report["room"]:
            self._note_own_limits(report["own_limits"])
        discovery.note_found(report["unparked"] or (), self._tenants_here, now, first=False, checked=False)
        if request.look and report["look"]:
            discovery.learn(request.look, report["look"], report["began"], self._tenants_here, now)
        self._surprised = report["surprised"]
        if report["lanes"]:
            self._note_claim(rows, report, now)

        next_release = releases.next_beyond(self._release_span)
        if not report["room"]:
            return next_release
        if (
            len(rows) == report["room"]  # It got all that it asked for, so there may be more.
            or self._surprised
            or self.only_counting
            # The known lanes ran short, and it did not look for more.
            or (request.kinds and not request.look)
            or (lanes.open_count and (rows or lanes.changes != self._changes_before))  # The plan will differ.
        ):
            return now
        return min(
            next_release, discovery.next_look(now), lanes.next_rest_end(), self._allocation.next_kind_at
        )

    def _note_own_limits(self, limits: dict[str, int] | None) -> None:
        lanes = self._lanes
        lanes.tenant_limit = self._queue.tenant_limit or (None if limits is None else inf)
        before, lanes.own_limits = lanes.own_limits, limits or {}
        for tenant in self._tenants_here:
            if before.get(tenant) != lanes.own_limits.get(tenant):
                lanes.full_tenants.discard(tenant)
                lanes.changes += 1

    def _guess(self, look: Look) -> KnownLane | None:
        """With no lane open, guess that the next job is in the same lane as the last one.

        A right guess saves a trip. A wrong one is harmless, since the look stops the claim if it finds
        another lane.
        """
        last = self._last_served
        if last is None or last.resting or look.expected is None:
            return None
        look.expected.append(lane_name(last.kind, last.priority, last.tenant))
        return self._lanes.lane(last.kind, last.priority, last.tenant)

    def _note_claim(self, rows: Sequence[Claimed], report: Report, now: float) -> None:
        """Move each requested lane's head, and close or stop the lanes that gave no jobs."""
        lanes, quotas = self._lanes, self._allocation.quotas
        assert report["lanes"] is not None
        # How many jobs each lane gave, and when its last came due. The rows are in that order.
        if len(quotas) == 1:
            counts = {(row.kind, row.priority, row.tenant): len(rows) for row in rows[-1:]}
            last = {(row.kind, row.priority, row.tenant): row.run_at for row in rows[-1:]}
        else:
            names = [(row.kind, row.priority, row.tenant) for row in rows]
            counts, last = Counter(names), dict(zip(names, [row.run_at for row in rows], strict=True))
        taken = {lane: counts.get((lane.kind, lane.priority, lane.tenant), 0) for lane in quotas}
        self._note_turns(dict(taken))

        ran_short = len(rows) < report["room"] and not report["cut"]
        for lane, head, quota, wait, whole_kind in zip(quotas, *report["lanes"], strict=True):
            if jobs := taken[lane]:
                # Move past any job that someone else has locked, so that it cannot pin the lane there.
                lane.head, lane.locked_rest = last[lane.kind, lane.priority, lane.tenant], 0.0
            if head is None:
                lanes.close(lane)
            elif wait is not None:
                lanes.stop(lane, head, wait, whole_kind, lane.tenant in self._tenants_here, now)
                lanes.changes += 1
            elif quota and ran_short and not jobs and head <= lane.head:
                # It has jobs and was allowed some, yet gave none. So another transaction has locked them.
                first, longest = tuning.LOCKED_REST
                lane.locked_rest = min(2 * lane.locked_rest or first, longest)
                lanes.order.serve(lane)
                lanes.rest(lane, head, lane.locked_rest, now)
            else:
                lanes.changes += head > lane.head
                lanes.open(lane, max(head, lane.head) if jobs else head, first=True)
                lane.has_backlog = jobs > 0
            self._discovery.note_claim(lane, jobs, emptied=head is None)

    def _note_turns(self, jobs: dict[KnownLane, int]) -> None:
        """Tell the fair order which of the planned turns got a job."""
        for lane in self._allocation.turns or self._allocation.quotas:
            if jobs[lane]:
                jobs[lane] -= 1
                self._lanes.order.serve(lane)
                self._last_served = lane
