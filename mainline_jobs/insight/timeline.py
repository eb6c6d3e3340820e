"""Who held each queue's threads over a period, and how long jobs waited meanwhile."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from mainline_jobs.insight.blame import Blame, explain_waits, worst_first
from mainline_jobs.insight.queues import RECENT, QueueFacts, gather
from mainline_jobs.store import Database
from mainline_jobs.store.reading import history, waits
from mainline_jobs.store.reading.fleet import Settings
from mainline_jobs.store.reading.history import Cell, Coverage, Period, WaitCell
from mainline_jobs.store.reading.waits import Wait

STEPS = 120
_SHORTEST = 0.12
_WORTH_EXPLAINING = 1.0  # Seconds, or the queue's max_wait if that is less. The summaries keep such waits.
_MOST_LISTED = 8  # Waits in each queue.


@dataclass(frozen=True)
class QueueTimeline:
    """One queue. Each sequence has a value for every step."""

    queue: str
    capacity: int  # Its threads today.
    max_wait: float | None
    threads: Mapping[str, Sequence[float]]  # The mean number that each kind held, the busiest kind first.
    unheard: Sequence[float]  # Those that silent workers may or may not have held.
    started_after: Mapping[str, Mapping[int, float]]  # Each kind's longest wait that ended in a step.
    waits: Sequence[float]  # The longest wait so far of any job that was waiting,
    paused_waits: Sequence[float]  # and apart from those, of any that mostly waited for a pause to end.
    longest: Mapping[str, float]  # Each kind's longest wait that touched the period, the longest first.
    blames: Sequence[Blame] = ()  # The worst waits, with their causes.

    @property
    def missed(self) -> bool:
        return any(map(self.is_late, self.longest))

    @property
    def waited(self) -> list[str]:
        """The kinds whose wait was of any consequence."""
        return [kind for kind, seconds in self.longest.items() if seconds > _consequential(self.max_wait)]

    def is_late(self, kind: str) -> bool:
        return self.longest.get(kind, 0) > (self.max_wait or math.inf)

    @property
    def starved(self) -> list[Blame]:
        """The waits past the target that were mostly for threads that others held."""
        target = self.max_wait or math.inf
        return [blame for blame in self.blames if blame.wait.seconds > target and blame.crowded_out]

    @property
    def starved_alike(self) -> list[str]:
        """The kinds of those that had the same main cause as the first wait."""
        main = {one.waiter: (one.causes[0].reason, one.causes[0].kind) for one in self.blames if one.causes}
        alike = (one for one in self.starved if main[one.waiter] == main[self.blames[0].waiter])
        return list(dict.fromkeys(one.wait.kind for one in alike))


@dataclass(frozen=True)
class Timeline:
    period: Period
    width: int  # In seconds, of the summaries that it is drawn from.
    # The parts of the period from before the history begins, and from after its end if that is far behind.
    too_early: Period | None
    too_late: Period | None
    # Where that end is. A wait is recorded once it has ended, so even an earlier period may then lack some.
    behind_since: datetime | None
    lanes: Sequence[QueueTimeline]  # Those that missed their target first, then the busiest.
    quiet: Sequence[str]

    @property
    def unknown(self) -> list[Period]:
        return [part for part in (self.too_early, self.too_late) if part]

    @property
    def complete(self) -> bool:
        return not (self.too_early or self.behind_since)


@dataclass(frozen=True)
class _Grid:
    """A period's steps, and the stretches of whole summaries that are read for it."""

    since: float
    until: float
    width: int

    @cached_property
    def step(self) -> float:
        return (self.until - self.since) / STEPS

    @cached_property
    def stretch(self) -> int:
        return max(int(self.step / self.width), 1) * self.width

    def place(self, moment: float) -> float:
        return (moment - self.since) / self.step

    def spread(self, cell: Cell, seconds: float, steps: list[float]) -> None:
        """Add one stretch's thread time evenly to the steps that it covers."""
        start, end = self.place(cell.since), self.place(cell.until)
        for number in range(max(int(start), 0), min(math.ceil(end), STEPS) if end > start else 0):
            steps[number] += seconds / self.step * (min(end, number + 1) - max(start, number)) / (end - start)


def read_timeline(database: Database, span: timedelta | None, until: datetime | None) -> Timeline:
    """With no `span`, the part of the last hour in which anything happened."""
    known = history.coverage(database)
    end = min(until.timestamp(), known.now) if until else known.now
    start = end - (span or RECENT).total_seconds()
    queues = gather(database)
    piles = [pile for queue in queues.values() for pile in queue.piles if pile.state == "ready"]
    piles = [pile for pile in piles if pile.ready_at and pile.ready_at.timestamp() < end]
    waiting = [wait for wait in waits.ongoing(database, piles, known.now) if wait.since < end]
    grid = _grid(known, *((start, end) if span else _fit(database, known, start, end, waiting)))

    cells, wait_cells, lines = defaultdict(list), defaultdict(list), defaultdict(list)
    summed, ended = history.cells(database, known, grid.since, grid.until, grid.width, grid.stretch, STEPS)
    for cell in summed:
        cells[cell.queue].append(cell)
    for wait in waiting:
        lines[wait.queue].append(wait)
        paused = wait.unchosen < wait.seconds / 2
        wait_cells[wait.queue].append(
            WaitCell(wait.queue, wait.kind, STEPS, wait.since, wait.seconds, paused)
        )
    for wait_cell in ended:
        wait_cells[wait_cell.queue].append(wait_cell)
    lanes = [
        _lane(queues.get(name) or QueueFacts(Settings(name)), cells[name], wait_cells[name], grid)
        for name in sorted({*cells, *wait_cells})
    ]
    lanes.sort(key=lambda lane: (not lane.missed, -sum(map(sum, lane.threads.values()))))

    if names := {wait_cell.queue for wait_cell in ended}:
        for wait in waits.ended(database, known, grid.since, grid.until, grid.width, names):
            lines[wait.queue].append(wait)
    worst = {lane.queue: _worth_listing(lane, lines[lane.queue]) for lane in lanes}
    blames = explain_waits(database, known, worst, queues.values())
    return Timeline(
        Period.between(grid.since, grid.until),
        grid.width,
        _part(grid.since, min(known.since, grid.until)),
        _part(max(known.until, grid.since), grid.until),
        datetime.fromtimestamp(known.until, UTC) if known.until < known.now else None,
        [replace(lane, blames=blames[lane.queue]) for lane in lanes],
        sorted(queues.keys() - blames.keys()),
    )


def _consequential(max_wait: float | None) -> float:
    return min(max_wait or math.inf, _WORTH_EXPLAINING)


def _worth_listing(lane: QueueTimeline, line: Iterable[Wait]) -> list[Wait]:
    """Its misses or, if it has none, its worst wait."""
    if lane.missed and lane.max_wait:
        return worst_first(line, lane.max_wait, _MOST_LISTED)
    return worst_first(line, _consequential(lane.max_wait), 1)


def _part(since: float, until: float) -> Period | None:
    return Period.between(since, until) if since < until else None


def _fit(
    database: Database, known: Coverage, since: float, until: float, waiting: Sequence[Wait]
) -> tuple[float, float]:
    active = history.active(database, known, since, until, known.widths_at(since)[0])
    if not active and not waiting:
        return since, until
    first, last = active or (until, until)
    first = max(min([first, *(wait.since for wait in waiting)]), since)
    return first, until if waiting or known.until < until else last


def _grid(known: Coverage, since: float, until: float) -> _Grid:
    """With the widest summaries that fit in a step, or else the narrowest that are still kept."""
    since = min(since, until - _SHORTEST)
    widths = known.widths_at(since)
    width = max([widths[0], *(width for width in widths if width <= (until - since) / STEPS)])
    if width > max((until - since) / STEPS, 1):
        # Or part of a summary would be drawn as if all of it had happened there.
        since, until = history.whole_periods(since, until, width)
    return _Grid(since, min(until, known.now), width)


def _lane(
    queue: QueueFacts, cells: Iterable[Cell], wait_cells: Iterable[WaitCell], grid: _Grid
) -> QueueTimeline:
    threads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * STEPS)
    unheard = [0.0] * STEPS
    waits = list(wait_cells)
    for cell in cells:
        grid.spread(cell, cell.thread_seconds, threads[cell.kind])
        if cell.unheard_seconds:
            grid.spread(cell, cell.unheard_seconds, unheard)
        if cell.brief_wait is not None:
            step = min(int(grid.place((cell.since + cell.until) / 2)), STEPS - 1)
            waits.append(WaitCell(cell.queue, cell.kind, step, math.inf, max(cell.brief_wait, 0.0), False))

    started_after: defaultdict[str, dict[int, float]] = defaultdict(dict)
    longest: defaultdict[str, float] = defaultdict(float)
    for wait in waits:
        longest[wait.kind] = max(longest[wait.kind], wait.longest)
        if wait.step < STEPS and not wait.paused:
            dots, step = started_after[wait.kind], max(wait.step, 0)
            dots[step] = max(dots.get(step, 0.0), wait.longest)
    threads |= {kind: [0.0] * STEPS for kind in longest if kind not in threads}

    settings = queue.settings
    return QueueTimeline(
        queue.name,
        min(queue.threads or settings.override or settings.budget or 0, settings.fleet_limit or 2**31),
        settings.max_wait,
        dict(sorted(threads.items(), key=lambda item: -sum(item[1]))),
        unheard,
        dict(started_after),
        _line((wait for wait in waits if not wait.paused), grid),
        _line((wait for wait in waits if wait.paused), grid),
        dict(sorted(longest.items(), key=lambda item: -item[1])),
    )


def _line(waits: Iterable[WaitCell], grid: _Grid) -> list[float]:
    """For each step, the longest that any of these had waited by then."""
    # With a slot past the end, for the waits that went on after the period.
    ready, line = [math.inf] * (STEPS + 1), [0.0] * (STEPS + 1)
    for wait in waits:
        step = max(wait.step, 0)
        ready[step], line[step] = min(ready[step], wait.earliest_ready), max(line[step], wait.longest)
    oldest = math.inf
    for step in reversed(range(STEPS)):
        oldest = min(oldest, ready[step + 1])
        line[step] = max(line[step], grid.since + (step + 1) * grid.step - oldest)
    return line[:STEPS]
