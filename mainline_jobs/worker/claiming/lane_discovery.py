"""Keeping a group's lanes up to date, at a cost that does not grow with how many wait.

- A survey reads the first few lanes of every kind. For most queues that is all of them.
- A kind with more is a crowd, which sweeps read a page at a time.
- When a survey is too slow to do often, a glance at the latest arrivals takes its place.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mainline_jobs.kinds import Kind
from mainline_jobs.store.claims import BEGINNING, Look, Looked, Sight
from mainline_jobs.worker.claiming.lanes import MOST, KnownLane, Lanes
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LATE_COMMITS, SHARE, LookBack

FEW = 16
PAGE = 256
_ARRIVALS = 200
# A job's time is that of its send. So now and then, look among older arrivals for one that committed late.
_LONG_TRANSACTION = 600.0
_CROWDS_AT_ONCE = 4
# The share of the time that goes to a crowd with lanes that have not been seen.
_URGENT_SHARE = 0.2
_START = (-(2**31), "")


@dataclass
class Crowd:
    cursor: tuple[int, str] = _START
    laps: int = 1  # How often the sweep must still reach the end to have seen every lane.
    # No job that is less urgent than this may start, since one in a lane not yet seen would come first.
    ceiling: float = float("inf")
    again: bool = False  # A lane behind the cursor may have opened, so another lap follows.
    barren: bool = False  # No page has opened a lane since the last lap ended, so the next can take its time.
    starts: int = 0  # Since its lanes were last forgotten.
    stale: int = 0  # By how much its lanes that proved empty outnumber the others of late.


class Scout:
    def __init__(self, queue: str, kinds: Mapping[str, Kind], lanes: Lanes) -> None:
        self._queue = queue
        self._kinds = kinds
        self._lanes = lanes
        self._back = LookBack(*LATE_COMMITS, share=SHARE)
        self._span = EVERYTHING
        self._mark = BEGINNING  # The database's time at the last look.
        self._looked_at = self._swept_at = self._sweep_cost = 0.0
        self._late_due = 0.0
        self._seeking_late = False
        self._oldest_unseen = False  # The queue is not fair, and a glance has shown only a burst's end.
        self.crowds: dict[str, Crowd] = {}
        self._ignored: set[str] = set()  # Kinds that this process does not know.
        self._usual: list[KnownLane] = []  # Each kind's lane at its own priority, with no tenant.
        self._kind_count = -1
        self._lately: dict[tuple[str, int], None] = {}
        # Tenants that are held for as long as this group runs one of their jobs, as far as it knows.
        self.held_tenants: set[str] = set()

    def start_over(self) -> None:
        """Old jobs may be ready again, after a rescue or an operator's change."""
        self._back.at_once()
        self._lanes.forget_holds()
        self.held_tenants.clear()
        self._sweep_again()
        for crowd in self.crowds.values():
            crowd.again, crowd.barren = crowd.cursor != _START, False

    def look(self, now: float, *, hungry: bool, careful: bool) -> Look | None:
        """What to look for in the next trip. A `careful` look stops a claim that it shows to be wrong."""
        # In arrival order, a known lane's next job may be younger than one in a lane that has just opened.
        span = self._back.span(now) or (self._back.shortest if hungry or not self._lanes.fair else None)
        sweeps = self._sweeps(now, hungry)
        if span is None and not sweeps:
            return None
        expected = None
        if careful and (known := self._lanes.in_play(2 * FEW)) is not None:
            expected = [name_of(lane) for lane in known]
        elif careful and now - self._looked_at > 0.1:
            expected = []  # There are too many to list, and they may be out of date.
        look = Look(sweeps=sweeps, page=PAGE, careful=careful, expected=expected, ignored=list(self._ignored))
        self._seeking_late = span == EVERYTHING and hungry and bool(self.crowds) and now >= self._late_due
        if span is None:
            return look
        self._span = span
        if span == EVERYTHING:
            since = self._mark - (_LONG_TRANSACTION if self._seeking_late else 2.0) if self.crowds else None
            look = look._replace(flood_since=self._mark - 2.0)
            return look._replace(survey=FEW + 1, since=since, arrivals=_ARRIVALS if since else None)
        kinds, priorities = self._closed_without_tenant()
        return look._replace(since=self._mark - span, kinds=kinds, priorities=priorities, arrivals=_ARRIVALS)

    def learn(self, look: Look, looked: Looked, began: float, mine: Mapping[str, int], now: float) -> None:
        """`began` is the database's time before the look, and `mine` counts this group's jobs by tenant."""
        if look.survey or look.since:
            self._back.note(self._span, looked["seconds"], now)
            self._mark, self._looked_at = began, now
        self.see(looked["arrivals"], mine, now, first=False)
        found = self.see(looked["lanes"], mine, now, first=bool(look.survey))
        if look.survey:
            self._surveyed([Sight(*sight) for sight in looked["lanes"]], found)
        if self._seeking_late:
            self._late_due = now + max(looked["seconds"] / SHARE, 0.5)
        if look.survey or looked["flooded"]:
            self._lanes.changes += self._oldest_unseen
            self._oldest_unseen = not (look.survey or self._lanes.fair)
        if self._oldest_unseen or (looked["flooded"] and self._span < 1):
            self._back.at_once()
        if looked["flooded"]:
            self._sweep_again()
        for cursor, page in zip(look.sweeps, looked["pages"], strict=True):
            known = self._lanes.open_count
            self.see(page, mine, now, first=True)
            if self._lanes.open_count > known and (crowd := self.crowds.get(cursor[0])):
                crowd.barren = False
            self._swept(cursor[0], Sight(*page[-1]) if len(page) == PAGE else None)
        if look.sweeps:
            self._swept_at, self._sweep_cost = now, 1.5 * looked["page_seconds"]

    def see(
        self, sights: Iterable[Sight], mine: Mapping[str, int], now: float, *, first: bool
    ) -> set[KnownLane]:
        lanes, found = self._lanes, set()
        for kind, priority, tenant, head, wait, whole_kind in sights:
            if kind not in self._kinds:
                self._ignored.add(kind)
                continue
            found.add(lane := lanes.lane(kind, priority, tenant))
            if wait is None:
                self.held_tenants.discard(tenant)
                # Its kind has been resumed, or a deploy has loosened its rate limit.
                if (known := lanes.kinds[kind]).held_until > now + 1:
                    known.held_until = 0.0
                    lanes.changes += 1
                    self._sweep_again()
                lanes.open(lane, head, first=first)
            else:
                self.hold(lane, head if first else min(head, lane.head), wait, whole_kind, mine, now)
        return found

    def hold(
        self, lane: KnownLane, head: float, wait: float, whole_kind: bool, mine: Mapping[str, int], now: float
    ) -> None:
        lanes = self._lanes
        if whole_kind and wait < 0:
            lanes.close_kind(lane.kind)
            lanes.kinds[lane.kind].held_until = float("inf")
        elif whole_kind:
            lanes.kinds[lane.kind].held_until = now + wait
            lanes.open(lane, head, first=True)
        elif wait < 0 and mine.get(lane.tenant):
            self.held_tenants.add(lane.tenant)
            lanes.open(lane, head, first=True)
        else:
            lane.head = head
            lanes.rest(lane, wait, now)

    def note_closed(self, lane: KnownLane) -> None:
        if not lane.tenant:
            self._lately.pop((lane.kind, lane.priority), None)
            self._lately[lane.kind, lane.priority] = None
            if len(self._lately) > 2 * FEW:
                del self._lately[next(iter(self._lately))]

    def note_turn(self, lane: KnownLane, starts: int) -> None:
        """Forget a crowd's lanes once others have emptied them, or once all that fit have had their turn."""
        crowd = self.crowds.get(lane.kind)
        if crowd is None or not self._lanes.fair:
            return
        crowd.starts += starts
        crowd.stale = max(crowd.stale + (-1 if starts else 1), 0)
        emptied = crowd.stale > 64
        had_turns = crowd.starts >= MOST and len(self._lanes.kinds[lane.kind].open) >= MOST
        if emptied and crowd.cursor[0] != lane.priority:
            self._lanes.close_kind(lane.kind)
            self.crowds[lane.kind] = Crowd(ceiling=lane.priority - 1)
        elif emptied or (had_turns and crowd.laps):
            # From where the sweep has got to, or the tenants whose names come last might never be reached.
            self._lanes.close_kind(lane.kind, from_priority=crowd.cursor[0])
            self.crowds[lane.kind] = Crowd(crowd.cursor, laps=2, ceiling=crowd.cursor[0] - 1)

    def ceiling(self, now: float) -> float:
        """The least urgent priority that can be served yet."""
        if self._oldest_unseen:
            return float("-inf")
        kinds = self._lanes.kinds
        return min(
            (crowd.ceiling for kind, crowd in self.crowds.items() if kinds[kind].held_until <= now),
            default=float("inf"),
        )

    def next_look(self, now: float) -> float:
        """When a group with idle threads should look again, to see what the last look passed over."""
        due = self._back.next_beyond(self._span)
        if sweepable := self._sweepable(now):
            due = min(due, self._next_sweep(sweepable, hungry=True))
        return due

    def _closed_without_tenant(self) -> tuple[list[str], list[int]]:
        """Only tenants' jobs are indexed by arrival, so the likely lanes of the others are tried in turn."""
        lane = self._lanes.lane
        if self._kind_count != len(self._kinds):
            kinds = list(self._kinds.values())
            ours = [one for one in kinds if one.actor.queue_name == self._queue]
            self._usual, self._kind_count = [lane(one.name, one.priority, "") for one in ours], len(kinds)
        likely = [*self._usual, *(lane(*one, "") for one in self._lately)]
        closed = {(one.kind, one.priority) for one in likely if not one.waiting}
        return [kind for kind, _ in closed], [priority for _, priority in closed]

    def _surveyed(self, sights: list[Sight], found: set[KnownLane]) -> None:
        self._ignored = {sight.kind for sight in sights if sight.kind not in self._kinds}
        counts = Counter(sight.kind for sight in sights if sight.kind in self._kinds)
        last = {sight.kind: sight.priority for sight in sights}
        self.crowds = {kind: crowd for kind, crowd in self.crowds.items() if counts[kind] > FEW}
        for name, count in counts.items():
            if count > FEW and name not in self.crowds:
                self.crowds[name] = Crowd(ceiling=last[name] - 1)
        for name, kind in self._lanes.kinds.items():
            if kind.open and name not in self.crowds:
                for lane in kind.open - found:
                    self._lanes.close(lane)

    def _sweep_again(self) -> None:
        for crowd in self.crowds.values():
            if not crowd.laps:
                crowd.cursor, crowd.laps = _START, 1

    def _sweepable(self, now: float, hungry: bool = True) -> list[str]:
        kinds, bounded = self._lanes.kinds, self._lanes.fair and not hungry
        return [
            name
            for name in self.crowds
            if kinds[name].held_until <= now and not (bounded and len(kinds[name].open) >= MOST)
        ]

    def _next_sweep(self, kinds: list[str], hungry: bool) -> float:
        unseen = [crowd for kind in kinds if (crowd := self.crowds[kind]).laps]
        if hungry and not all(crowd.barren for crowd in unseen):
            return self._swept_at
        return self._swept_at + self._sweep_cost / (_URGENT_SHARE if unseen else SHARE)

    def _sweeps(self, now: float, hungry: bool) -> list[tuple[str, int, str]]:
        if not self.crowds:
            return []
        kinds = self._sweepable(now, hungry)
        unseen = [kind for kind in kinds if self.crowds[kind].laps]
        if now < self._next_sweep(kinds, hungry):
            return []
        chosen = sorted(unseen or kinds, key=lambda kind: self.crowds[kind].ceiling)[:_CROWDS_AT_ONCE]
        for kind in chosen:
            self.crowds[kind] = self.crowds.pop(kind)  # To the back of the line.
        return [(kind, *self.crowds[kind].cursor) for kind in chosen]

    def _swept(self, kind: str, last: Sight | None) -> None:
        """`last` is the page's last lane, unless the kind ended within the page."""
        if (crowd := self.crowds.get(kind)) is None:
            return
        if crowd.laps == 2:
            # This lap began midway, so it covers only the rest of that priority.
            crowd.ceiling = crowd.cursor[0]
            if last is None or last.priority > crowd.cursor[0]:
                crowd.cursor, crowd.laps = _START, 1
            else:
                crowd.cursor = (last.priority, last.tenant)
        elif last is None:
            crowd.cursor, crowd.laps, crowd.ceiling = _START, int(crowd.again), float("inf")
            crowd.again, crowd.barren = False, not crowd.again
        else:
            crowd.cursor = (last.priority, last.tenant)
            if crowd.ceiling != float("inf"):
                # Any fair choice among the lanes seen so far will do. The oldest job may be in any of them.
                crowd.ceiling = last.priority if self._lanes.fair else last.priority - 1


def name_of(lane: KnownLane) -> str:
    """As look.sql spells it."""
    return f"{lane.kind}\x1e{lane.priority}\x1e{lane.tenant}"
