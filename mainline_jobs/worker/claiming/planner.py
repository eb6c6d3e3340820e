"""What a group asks for in each round trip, and what it learns from the answer.

It deals the free threads among the lanes that it knows, in the order of `fairness`. The database carries the
plan out as far as jobs and limits allow, and says what is left in each lane.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mainline_jobs.kinds import Kind
from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store.claims import BEGINNING, Claimed, Report, Request
from mainline_jobs.worker.claiming.allocation import Deal
from mainline_jobs.worker.claiming.lane_discovery import Scout, name_of
from mainline_jobs.worker.claiming.lanes import KnownLane, Lanes
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LATE_COMMITS, SHARE, LookBack
from mainline_jobs.worker.claiming.running_counts import Census


class Planner:
    def __init__(self, queue: Queue, kinds: Mapping[str, Kind]) -> None:
        self._queue = queue
        self._kinds = kinds
        self._lanes = Lanes(queue.fair)
        self._scout = Scout(queue.name, kinds, self._lanes)
        self._limited = queue.fleet_limit is not None or queue.tenant_limit is not None
        self._start_over = False
        self._surprised = False
        self._last_served: KnownLane | None = None
        self._others = Census()
        # Where the scans for held jobs begin.
        self._held_back = LookBack(*LATE_COMMITS, share=SHARE / 8)
        self._held_span = EVERYTHING
        self._held_mark = BEGINNING
        # The request that is under way.
        self._deal = self._new_deal(0.0)
        self._by_tenant: Counter[str] = Counter()
        self._changes = 0
        self._asked_at = 0.0
        # The request claims nothing, and must carry no outcomes either. If threads were given up in one trip
        # and taken in the next, other workers would count them as free, and make up for it.
        self.only_counting = False

    def start_over(self) -> None:
        """Old jobs may be ready again, after a rescue or an operator's change. Any thread may call this."""
        self._start_over = True

    def note_ends(self, ends: Iterable[tuple[Claimed, Outcome]]) -> None:
        """Call this before the request that carries these outcomes."""
        lanes, held_tenants = self._lanes, self._scout.held_tenants
        compete = lanes.open_count > 1 or held_tenants
        for row, outcome in ends:
            if outcome.ending in ("returned", "interrupted"):
                lanes.open(lanes.lane(row.kind, row.priority, row.tenant), row.run_at, first=False)
            if compete:
                held_tenants.discard(row.tenant)
                if outcome.started and outcome.ended:
                    lanes.note_length(row.kind, row.priority, row.tenant, outcome.ended - outcome.started)

    def request(self, bare: Request, held: Iterable[Claimed], budget: int, now: float) -> Request:
        """Fill in a request that says how many jobs are wanted. `held` are those whose outcomes it lacks."""
        queue, lanes = self._queue, self._lanes
        if self._start_over:
            self._start_over = False
            self._scout.start_over()
            self._held_back.at_once()
        self._held_span = self._held_back.span(now) or self._held_back.shortest
        held_since = max(self._held_mark - self._held_span, BEGINNING)
        self._deal = deal = self._new_deal(now)
        just_counted, self.only_counting = self.only_counting, False
        if not (bare.free or bare.ahead):
            return bare._replace(held_since=held_since)

        lanes.end_rests(now)
        free = bare.free
        compete = lanes.open_count > 1 or queue.tenant_limit is not None
        held = list(held) if compete or self._limited else []  # A group may hold many thousands.
        if queue.fleet_limit is not None:
            # As many as are likely to be allowed, or the first lane of the plan would get them all.
            free = min(free, max(queue.fleet_limit - len(held) - self._others.total, 1))
        self._by_tenant = Counter([row.tenant for row in held] if queue.tenant_limit else ())
        census = self._others.due(now) if self._limited or queue.fair else None
        if queue.fair and compete:
            deal.count(held, self._others)
            if bare.ahead:
                deal.allow_for_waiting(len(held) + free + bare.ahead, budget)
        # Never twice in a row, since a busy process may take longer than that between any two trips.
        recount = census and self._others.is_stale(now) and lanes.open_count > 1 and not just_counted
        if not queue.fair:
            deal.list_oldest(free + bare.ahead)
        elif recount:
            self.only_counting = deal.has_takers()
        else:
            deal.share(free, bare.ahead, budget, self._kinds)
        plan = deal.quotas
        hungry = not self.only_counting and (sum(plan.values()) < free or not lanes.open_count)
        look = self._scout.look(now, hungry=hungry, careful=not self._surprised)

        # With nothing known, the next job is most likely in the last one's lane. A careful look makes it safe
        # to ask for that straight away, which saves a round trip.
        guess = self._last_served
        if not lanes.open_count and guess and not guess.resting and look and look.expected is not None:
            guess = lanes.lane(guess.kind, guess.priority, guess.tenant)
            plan[guess] = free + bare.ahead
            look.expected.append(name_of(guess))

        self._changes, self._asked_at = lanes.changes, now
        return bare._replace(
            free=free,
            fair=queue.fair,
            fleet_limit=queue.fleet_limit,
            tenant_limit=queue.tenant_limit,
            rates={
                name: rules for name in {lane.kind for lane in plan} if (rules := self._kinds[name].rates)
            },
            kinds=[lane.kind for lane in plan],
            priorities=[lane.priority for lane in plan],
            tenants=[lane.tenant for lane in plan],
            heads=[lane.head for lane in plan],
            quotas=list(plan.values()),
            held_since=held_since,
            running_since=self._others.since,
            running_before=self._others.before,
            running_age=self._others.age(now),
            census=census,
            shared=self._limited or compete,
            look=look,
        )

    def learn(self, request: Request, rows: Sequence[Claimed], report: Report, now: float) -> float:
        """Returns when the next round trip is due if threads are still idle and nothing else happens."""
        scout, lanes = self._scout, self._lanes
        self._held_back.note(self._held_span, report["held_seconds"], now)
        self._held_mark = (
            request.held_since + self._held_back.shortest if report["behind"] else report["began"]
        )
        if report["census"]:
            self._others.learn(request.census, report["census"], self._asked_at, now)
        scout.see(report["unparked"] or (), self._by_tenant, now, first=False)
        if request.look and report["look"]:
            scout.learn(request.look, report["look"], report["began"], self._by_tenant, now)
        self._surprised = report["surprised"]
        if report["lanes"]:
            self._note_claim(rows, report, now)

        due = self._held_back.next_beyond(self._held_span)
        if not report["room"]:
            return due
        if len(rows) == report["room"]:
            return now  # It asked for fewer than it has threads for.
        learnt = rows or lanes.changes != self._changes
        unsought = request.kinds and not request.look  # The plan ran short, and there was no look for more.
        if report["surprised"] or self.only_counting or unsought or (learnt and lanes.open_count):
            return now
        return min(due, scout.next_look(now), lanes.next_rest_end(), self._deal.kinds_held_until)

    def _new_deal(self, now: float) -> Deal:
        return Deal(self._lanes, self._scout, self._queue.tenant_limit, now)

    def _note_claim(self, rows: Sequence[Claimed], report: Report, now: float) -> None:
        lanes, scout, plan = self._lanes, self._scout, self._deal.quotas
        assert report["lanes"] is not None
        # The rows are in order, so this is each lane's last.
        if len(plan) == 1:
            taken = {(row.kind, row.priority, row.tenant): len(rows) for row in rows[-1:]}
            last = {(row.kind, row.priority, row.tenant): row.run_at for row in rows[-1:]}
        else:
            names = [(row.kind, row.priority, row.tenant) for row in rows]
            taken, last = Counter(names), dict(zip(names, [row.run_at for row in rows], strict=True))
        short = len(rows) < report["room"] and not report["cut"]

        unserved = {lane: taken.get((lane.kind, lane.priority, lane.tenant), 0) for lane in plan}
        starts = dict(unserved)
        for lane in self._deal.turns or plan:
            if unserved[lane]:
                unserved[lane] -= 1
                lanes.shares.serve(lane)
                self._last_served = lane

        for lane, head, quota, wait, whole_kind in zip(plan, *report["lanes"], strict=True):
            count = starts[lane]
            if count:
                # Past the last job taken: one before it that someone has locked must not pin the lane there.
                lane.head, lane.misses = last[lane.kind, lane.priority, lane.tenant], 0
            if head is None:
                lanes.close(lane)
                scout.note_closed(lane)
            elif wait is not None:
                scout.hold(lane, head, wait, whole_kind, self._by_tenant, now)
                lanes.changes += 1
            elif quota and short and not count and head <= lane.head:
                # Another transaction has its jobs locked.
                lane.head, lane.misses = head, lane.misses + 1
                lanes.shares.serve(lane)
                lanes.rest(lane, min(0.001 * 2 ** min(lane.misses, 10), 0.4), now)
            else:
                lanes.changes += head > lane.head
                lanes.open(lane, max(head, lane.head) if count else head, first=True)
                lane.deep = count > 0
            if scout.crowds and (count or head is None):
                scout.note_turn(lane, count)
