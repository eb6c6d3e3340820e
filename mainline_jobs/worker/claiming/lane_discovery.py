"""Finding the lanes that have ready jobs, at a cost that does not grow with the number of jobs or tenants.

A trip may carry a look, which look.sql carries out just before the claim. A look reads up to three things:

- A survey reads the first few lanes of every kind. For most queues, that is all of their lanes.
- A sweep reads the next page of a kind that has more. See sweeps.py.
- Arrivals are the jobs that became ready last. They show a newcomer without waiting for a sweep, and they
  stand in for surveys while dead index entries make those slow. See lookback.py.

A table of the lanes that have work would not be simpler. Senders must never wait for each other, so they
could only append notes for workers to fold into it. In a trial that made sends 5 to 8% slower, and folding
took 10 µs a note. The notes leave dead index entries too, and jobs that wait during an upgrade have no notes,
so surveys and sweeps would have to stay.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from math import inf

from mainline_jobs.kinds import Kind
from mainline_jobs.store.claims import BEGINNING, FoundLane, Look, Looked, lane_name
from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.lanes import KnownLane, Lanes
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LookBack
from mainline_jobs.worker.claiming.sweeps import Sweeps


class LaneDiscovery:
    def __init__(self, queue: str, kinds: Mapping[str, Kind], lanes: Lanes) -> None:
        self._queue = queue
        self._kinds = kinds
        self._lanes = lanes
        self._sweeps = Sweeps(lanes)
        self._look_back = LookBack(*tuning.LATE_COMMITS, share=tuning.SCAN_SHARE)
        # How far back the last survey or read of arrivals went, and its time by our clock and the database's.
        self._span = EVERYTHING
        self._looked_at, self._database_time = 0.0, BEGINNING
        self._needs_survey = False  # The queue is not fair, and the arrivals showed only the end of a burst.
        self._unknown_kinds: set[str] = set()  # Kinds that have jobs, but no actor in this process.
        # Lanes with no tenant: each kind's at its usual priority, and the last few that ran empty.
        self._usual: list[KnownLane] = []
        self._kind_count = -1
        self._emptied: dict[tuple[str, int], None] = {}

    def start_over(self) -> None:
        self._look_back.scan_everything_next()
        self._lanes.forget_stops()
        self._sweeps.start_over()

    def look_sooner(self) -> None:
        self._look_back.scan_sooner()

    def priority_limit(self, now: float) -> float:
        """Return the least urgent priority that may start. An unseen lane could come before any other."""
        return -inf if self._needs_survey else self._sweeps.priority_limit(now)

    def next_look(self, now: float) -> float:
        """When a group with idle threads should look again, to see what the last look may have missed."""
        return min(self._look_back.next_beyond(self._span), self._sweeps.next_page(now, idle=True)[0])

    def look(self, now: float, *, idle: bool, careful: bool) -> Look | None:
        """What the next trip should read. `idle` says that the known lanes leave threads free.

        A `careful` look stops the trip's claim if it finds a lane that the plan did not allow for.
        """
        span = self._look_back.span(now)
        # In a queue that is not fair, any new lane may have the oldest job, so every claim needs a look.
        if span is None and (idle or not self._lanes.fair):
            span = self._look_back.shortest
        page_due, kind = self._sweeps.next_page(now, idle=idle)
        pages = [(kind, *self._sweeps.by_kind[kind].cursor)] if kind and page_due <= now else []
        if span is None and not pages:
            return None
        expected = self._expected(now) if careful else None
        ignored = list(self._unknown_kinds)
        look = Look(sweeps=pages, page=tuning.PAGE, careful=careful, expected=expected, ignored=ignored)
        if span is None:
            return look
        self._span = span
        if span != EVERYTHING:
            kinds, priorities = self._likely_without_tenant()
            since = self._database_time - span
            return look._replace(arrivals=tuning.PAGE, since=since, kinds=kinds, priorities=priorities)
        if self._sweeps.by_kind:
            # The survey cannot see all of the lanes, so read the latest arrivals too, however old they are.
            recent = self._database_time - max(tuning.LATE_COMMITS)
            look = look._replace(arrivals=tuning.PAGE, since=BEGINNING, flood_since=recent)
        return look._replace(survey=tuning.SURVEY_LANES + 1)  # The extra lane shows whether there are more.

    def learn(self, look: Look, looked: Looked, began: float, tenants: Container[str], now: float) -> None:
        """Update the lanes from a look, which `began` at that time by the database's clock."""
        lanes = self._lanes
        if look.survey or look.since:
            self._look_back.note(self._span, looked["seconds"], now)
            self._looked_at, self._database_time = now, began
        self.note_found(looked["arrivals"], tenants, now, first=False)
        found = self.note_found(looked["lanes"], tenants, now, first=bool(look.survey))
        if look.survey:
            self._note_survey([FoundLane(*lane) for lane in looked["lanes"]], found)
        if looked["flooded"]:
            # More jobs have arrived than were read, so a sweep or a survey must find their lanes.
            self._sweeps.restart_complete()
            if not look.survey and (self._span == self._look_back.shortest or not lanes.fair):
                self._look_back.scan_everything_next()
                self._needs_survey = not lanes.fair
        for (kind, *_), page in zip(look.sweeps, looked["pages"], strict=True):
            before = lanes.open_count
            self.note_found(page, tenants, now, first=True)
            self._sweeps.note_page(kind, page, lanes.open_count > before, looked["page_seconds"], now)

    def note_found(
        self,
        found: Iterable[FoundLane],
        tenants: Container[str],
        now: float,
        *,
        first: bool,
        checked: bool = True,
    ) -> set[KnownLane]:
        """Open or stop each of these lanes.

        `tenants` are those whose jobs this group is running, if the queue has a tenant limit. `first` says
        that each lane's time is that of its first job. `checked` says that the database has checked the lanes
        against pauses and limits, so an open one shows that its kind may start again.
        """
        lanes, known = self._lanes, set()
        for kind, priority, tenant, run_at, wait, whole_kind in found:
            if kind not in self._kinds:
                self._unknown_kinds.add(kind)
                continue
            known.add(lane := lanes.lane(kind, priority, tenant))
            if wait is not None:
                head = run_at if first else min(run_at, lane.head)
                lanes.stop(lane, head, wait, whole_kind, tenant in tenants, now)
                continue
            lanes.full_tenants.discard(tenant)
            if checked and lanes.kinds[kind].stopped_until > now + tuning.STALE_AFTER:
                # The kind has been resumed, or a deploy has loosened its rate limit.
                lanes.kinds[kind].stopped_until = 0.0
                lanes.changes += 1
                self._sweeps.restart_complete()
            lanes.open(lane, run_at, first=first)
        return known

    def note_claim(self, lane: KnownLane, jobs: int, *, emptied: bool) -> None:
        if emptied and not lane.tenant:
            self._emptied.pop((lane.kind, lane.priority), None)
            self._emptied[lane.kind, lane.priority] = None
            if len(self._emptied) > tuning.SPARE_LANES:
                del self._emptied[next(iter(self._emptied))]
        if (jobs or emptied) and lane.kind in self._sweeps.by_kind:
            self._sweeps.note_claim(lane, jobs)

    def _expected(self, now: float) -> list[str] | None:
        """The lanes that the plan allows for. With None, only a more urgent lane stops the claim."""
        known = self._lanes.open_or_resting(tuning.SPARE_LANES)
        if known is not None:
            return [lane_name(lane.kind, lane.priority, lane.tenant) for lane in known]
        # There are too many to list. If they are out of date, any lane that is found stops the claim.
        return [] if now - self._looked_at > tuning.STALE_AFTER else None

    def _likely_without_tenant(self) -> tuple[list[str], list[int]]:
        """Return the likely lanes of jobs with no tenant. The index of arrivals has only tenants' jobs."""
        lane = self._lanes.lane
        if self._kind_count != len(self._kinds):  # An app may declare an actor at any time.
            kinds = list(self._kinds.items())  # A kind is there under each of its former names too.
            ours = [(name, one.priority) for name, one in kinds if one.actor.queue_name == self._queue]
            self._usual, self._kind_count = [lane(*one, "") for one in ours], len(kinds)
        likely = [*self._usual, *(lane(*one, "") for one in self._emptied)]
        closed = {(one.kind, one.priority) for one in likely if not one.waiting}
        return [kind for kind, _ in closed], [priority for _, priority in closed]

    def _note_survey(self, surveyed: list[FoundLane], found: set[KnownLane]) -> None:
        lanes = self._lanes
        lanes.changes += self._needs_survey
        self._needs_survey = False
        self._unknown_kinds = {lane.kind for lane in surveyed if lane.kind not in self._kinds}
        counts = Counter(lane.kind for lane in surveyed if lane.kind in self._kinds)
        cut_short = {lane.kind: lane.priority for lane in surveyed if counts[lane.kind] > tuning.SURVEY_LANES}
        self._sweeps.keep_only(cut_short)
        # The survey read the other kinds to their end, so any lane of theirs that it did not find is empty.
        for name, kind in lanes.kinds.items():
            if kind.open and name not in cut_short:
                for lane in kind.open - found:
                    lanes.close(lane)
