"""Who held each queue's threads over a period, and how long jobs waited meanwhile."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from mainline_jobs.insight.blame import Blame, explain_waits
from mainline_jobs.insight.queues import RECENT, QueueFacts, gather
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, history, waits
from mainline_jobs.store.reading.backlog import Pile
from mainline_jobs.store.reading.fleet import Settings
from mainline_jobs.store.reading.history import Cell, Period
from mainline_jobs.store.reading.waits import Wait

STEPS = 120
_SHORTEST = timedelta(milliseconds=120)
_WORTH_EXPLAINING = 1.0  # Seconds, or the queue's max_wait if that is less.
_ROUNDING = 1e-5
_MOST_EXPLAINED = 6  # Kinds in each queue.


@dataclass(frozen=True)
class QueueTimeline:
    """One queue. Each sequence has a value for every step."""

    queue: str
    capacity: int  # Its threads today.
    max_wait: float | None
    threads: Mapping[str, Sequence[float]]  # The mean number that each kind held, the busiest kind first.
    started_after: Mapping[str, Mapping[int, float]]  # Each kind's longest wait that ended in a step.
    waits: Sequence[float]  # The longest wait so far of any job that was waiting.
    missed: bool
    longest: Mapping[str, float]  # Each kind's longest wait, the longest first.
    blames: Sequence[Blame] = ()  # The causes of the first few of those.

    @property
    def waited(self) -> list[str]:
        """The kinds whose wait was of any consequence."""
        least = min(self.max_wait or math.inf, _WORTH_EXPLAINING)
        return [kind for kind, seconds in self.longest.items() if seconds > least]

    def is_late(self, kind: str) -> bool:
        return self.longest.get(kind, 0) > (self.max_wait or math.inf)

    @property
    def starved(self) -> list[str]:
        """The kinds that waited past the target, mostly for threads that other kinds held."""
        return [one.wait.kind for one in self.blames if self.is_late(one.wait.kind) and one.crowded_out]

    @property
    def starved_alike(self) -> list[str]:
        """Those of them whose wait had the same main cause as the longest."""
        main = {one.wait.kind: (one.causes[0].reason, one.causes[0].kind) for one in self.blames}
        return [kind for kind in self.starved if main[kind] == main[self.blames[0].wait.kind]]


@dataclass(frozen=True)
class Timeline:
    period: Period
    shortened: bool  # The period that was asked for holds too many attempts.
    lanes: Sequence[QueueTimeline]  # Those that missed their target first, then the busiest.
    quiet: Sequence[str]


def read_timeline(database: Database, span: timedelta | None, until: datetime | None) -> Timeline:
    """With no `span`, the part of the last hour in which anything happened."""
    now = fleet.now(database)
    until = min(until or now, now)
    asked = Period(until - (span or RECENT), until)
    with ThreadPoolExecutor(1) as aside:  # The backlog and the history are both slow to read.
        gathering = aside.submit(gather, database)
        period = affordable = history.affordable(database, asked)
        shortened = period != asked
        active = history.active(database, period) if span is None and not shortened else None
    queues = gathering.result()
    piles = [pile for queue in queues.values() for pile in queue.piles if pile.state == "ready"]
    waiting = {pile: pile.ready_at for pile in piles if pile.ready_at and pile.ready_at < until}
    if active:
        since = max(min([active.since, *waiting.values()]), period.since)
        period = Period(since, until if waiting else active.until)
    period = Period(min(period.since, period.until - _SHORTEST), period.until)

    cells, piled = defaultdict(list), defaultdict(list)
    for cell in history.cells(database, period, STEPS):
        cells[cell.queue].append(cell)
    for pile, since in waiting.items():
        piled[pile.queue].append((pile.kind, (period.until - since).total_seconds()))
    step = (period.until - period.since).total_seconds() / STEPS
    lanes = [
        _lane(queues.get(name) or QueueFacts(Settings(name)), cells[name], step, piled[name])
        for name in sorted({*cells, *piled})
    ]
    blames = defaultdict(list)
    chosen = _longest(database, period, lanes, waiting)
    for blame in explain_waits(database, chosen, queues.values(), affordable, shortened):
        blames[blame.wait.queue].append(blame)
    lanes = [replace(lane, blames=blames[lane.queue]) for lane in lanes]
    lanes.sort(key=lambda lane: (not lane.missed, -sum(map(sum, lane.threads.values()))))
    return Timeline(period, shortened, lanes, sorted(queues.keys() - {lane.queue for lane in lanes}))


def _longest(
    database: Database, period: Period, lanes: Sequence[QueueTimeline], waiting: Iterable[Pile]
) -> list[Wait]:
    """The longest wait of each kind that is to be explained, the longest first."""
    wanted = {
        (lane.queue, kind): lane.longest[kind] for lane in lanes for kind in lane.waited[:_MOST_EXPLAINED]
    }
    piles = [pile for pile in waiting if (pile.queue, pile.kind) in wanted]
    found = waits.of_oldest(database, piles, period.until) if piles else []
    # Where a job that is still waiting has waited longest, the history need not be read again.
    ongoing = {(w.queue, w.kind) for w in found if w.seconds > wanted[w.queue, w.kind] - _ROUNDING}
    if queues := {queue for queue, _ in wanted.keys() - ongoing}:
        found += waits.longest(database, period, queues, later=True)
    longest = {(wait.queue, wait.kind): wait for wait in sorted(found, key=lambda wait: wait.seconds)}
    return sorted((longest[name] for name in wanted if name in longest), key=lambda wait: -wait.seconds)


def _lane(
    queue: QueueFacts, cells: Sequence[Cell], step: float, waiting: Sequence[tuple[str, float]]
) -> QueueTimeline:
    """`waiting` has kinds that are still waiting, with how long they had been at the end of the period."""
    longest: defaultdict[str, float] = defaultdict(float)
    for kind, seconds in waiting:
        longest[kind] = max(longest[kind], seconds)
    # Each list has a slot past the end, for what happened after the period.
    threads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * (STEPS + 1))
    started_after: defaultdict[str, dict[int, float]] = defaultdict(dict)
    ready = [math.inf] * STEPS + [STEPS - max(longest.values()) / step if longest else math.inf]
    for cell in cells:
        held = threads[cell.kind]
        for number in range(cell.first, cell.last):
            held[number] += cell.attempts
        held[cell.first] -= cell.starts - cell.attempts * cell.first
        held[cell.last] += cell.ends - cell.attempts * cell.last
        ready[cell.first] = min(ready[cell.first], cell.earliest_ready)
        if cell.first == STEPS:
            longest[cell.kind] = max(longest[cell.kind], (STEPS - cell.earliest_ready) * step)
        elif cell.longest_wait is not None:
            longest[cell.kind] = max(longest[cell.kind], cell.longest_wait)
            dots = started_after[cell.kind]
            dots[cell.first] = max(dots.get(cell.first, 0.0), cell.longest_wait)

    line = [0.0] * STEPS
    oldest = math.inf
    for number in reversed(range(STEPS)):
        oldest = min(oldest, ready[number + 1])
        ended = (dots.get(number, 0.0) for dots in started_after.values())
        line[number] = max(0.0, (number + 1 - oldest) * step, *ended)

    settings = queue.settings
    return QueueTimeline(
        queue.name,
        min(queue.threads or settings.override or settings.budget or 0, settings.fleet_limit or 2**31),
        settings.max_wait,
        {kind: held[:STEPS] for kind, held in sorted(threads.items(), key=lambda item: -sum(item[1]))},
        dict(started_after),
        line,
        max(line) > (settings.max_wait or math.inf),
        dict(sorted(longest.items(), key=lambda item: -item[1])),
    )
