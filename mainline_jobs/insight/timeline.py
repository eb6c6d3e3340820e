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

STEPS = 120  # A chart divides its period into this many equal steps.
_SHORTEST = 0.12  # The shortest period that we draw, in seconds.
# We explain waits of over this many seconds, or over the queue's max_wait if that is less. The summaries keep
# such waits.
_WORTH_EXPLAINING = 1.0
_MOST_LISTED = 8  # Waits in each queue.


@dataclass(frozen=True)
class QueueTimeline:
    """One queue. Each sequence has a value for every step."""

    queue: str
    capacity: int  # How many threads it has now.
    max_wait: float | None
    threads: Mapping[str, Sequence[float]]  # The mean number that each kind held, the busiest kind first.
    unheard: Sequence[float]  # The threads of silent workers, which may or may not have been in use.
    started_after: Mapping[str, Mapping[int, float]]  # Each kind's longest wait that ended in a step.
    waits: Sequence[float]  # The longest wait so far among the jobs that were waiting.
    # The same for jobs that mostly waited for a pause to end, which `waits` leaves out.
    paused_waits: Sequence[float]
    longest: Mapping[str, float]  # Each kind's longest wait that touched the period, the longest first.
    blames: Sequence[Blame] = ()  # The worst waits, with their causes.

    @property
    def missed(self) -> bool:
        return any(map(self.is_late, self.longest))

    @property
    def waited(self) -> list[str]:
        """The kinds whose longest wait is worth explaining."""
        return [
            kind for kind, seconds in self.longest.items() if seconds > _least_wait_to_explain(self.max_wait)
        ]

    def is_late(self, kind: str) -> bool:
        return self.longest.get(kind, 0) > (self.max_wait or math.inf)

    @property
    def starved(self) -> list[Blame]:
        """The missed waits that were mostly for threads that other kinds or tenants held."""
        target = self.max_wait or math.inf
        return [blame for blame in self.blames if blame.wait.seconds > target and blame.crowded_out]

    @property
    def starved_alike(self) -> list[str]:
        """The starved kinds whose main cause is the same as the worst wait's."""
        main = {one.waiter: (one.causes[0].reason, one.causes[0].kind) for one in self.blames if one.causes}
        alike = (one for one in self.starved if main[one.waiter] == main[self.blames[0].waiter])
        return list(dict.fromkeys(one.wait.kind for one in alike))


@dataclass(frozen=True)
class Timeline:
    period: Period
    width: int  # The width in seconds of the summaries that it is drawn from.
    # The parts of the period that the history does not cover: before it begins, and after its latest summary
    # if that is far behind.
    too_early: Period | None
    too_late: Period | None
    # The end of the history, if it is far behind. A wait is recorded only when it ends, so even an earlier
    # period may then lack some.
    behind_since: datetime | None
    # One chart for each queue: those that missed their max_wait first, then the busiest.
    queues: Sequence[QueueTimeline]
    quiet: Sequence[str]  # The queues in which nothing happened.

    @property
    def unknown(self) -> list[Period]:
        return [part for part in (self.too_early, self.too_late) if part]

    @property
    def complete(self) -> bool:
        return not (self.too_early or self.behind_since)


@dataclass(frozen=True)
class _Grid:
    """Maps times to a chart's steps. `stretch` is the seconds of summaries that make up one cell."""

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
        """Spread one cell's thread time evenly over the steps that it covers."""
        start, end = self.place(cell.since), self.place(cell.until)
        for number in range(max(int(start), 0), min(math.ceil(end), STEPS) if end > start else 0):
            steps[number] += seconds / self.step * (min(end, number + 1) - max(start, number)) / (end - start)


def read_timeline(database: Database, span: timedelta | None, until: datetime | None) -> Timeline:
    """Read the `span` that ends at `until`. With no span, read the active part of the last hour."""
    coverage = history.coverage(database)
    end = min(until.timestamp(), coverage.now) if until else coverage.now
    start = end - (span or RECENT).total_seconds()
    queues = gather(database)
    job_counts = [count for queue in queues.values() for count in queue.job_counts if count.state == "ready"]
    job_counts = [count for count in job_counts if count.ready_at and count.ready_at.timestamp() < end]
    waiting = [wait for wait in waits.ongoing(database, job_counts, coverage.now) if wait.since < end]
    grid = _grid(
        coverage, *((start, end) if span else _active_period(database, coverage, start, end, waiting))
    )

    cells, wait_cells, waits_by_queue = defaultdict(list), defaultdict(list), defaultdict(list)
    summed, ended = history.cells(database, coverage, grid.since, grid.until, grid.width, grid.stretch, STEPS)
    for cell in summed:
        cells[cell.queue].append(cell)
    for wait in waiting:
        waits_by_queue[wait.queue].append(wait)
        paused = wait.unchosen < wait.seconds / 2
        wait_cells[wait.queue].append(
            WaitCell(wait.queue, wait.kind, STEPS, wait.since, wait.seconds, paused)
        )
    for wait_cell in ended:
        wait_cells[wait_cell.queue].append(wait_cell)
    charts = [
        _queue_timeline(queues.get(name) or QueueFacts(Settings(name)), cells[name], wait_cells[name], grid)
        for name in sorted({*cells, *wait_cells})
    ]
    charts.sort(key=lambda chart: (not chart.missed, -sum(map(sum, chart.threads.values()))))

    if names := {wait_cell.queue for wait_cell in ended}:
        for wait in waits.ended(database, coverage, grid.since, grid.until, grid.width, names):
            waits_by_queue[wait.queue].append(wait)
    worst = {chart.queue: _worth_listing(chart, waits_by_queue[chart.queue]) for chart in charts}
    blames = explain_waits(database, coverage, worst, queues.values())
    return Timeline(
        Period.between(grid.since, grid.until),
        grid.width,
        _part(grid.since, min(coverage.since, grid.until)),
        _part(max(coverage.until, grid.since), grid.until),
        datetime.fromtimestamp(coverage.until, UTC) if coverage.until < coverage.now else None,
        [replace(chart, blames=blames[chart.queue]) for chart in charts],
        sorted(queues.keys() - blames.keys()),
    )


def _least_wait_to_explain(max_wait: float | None) -> float:
    return min(max_wait or math.inf, _WORTH_EXPLAINING)


def _worth_listing(chart: QueueTimeline, line: Iterable[Wait]) -> list[Wait]:
    """Return the queue's missed waits or, if it has none, its worst wait."""
    if chart.missed and chart.max_wait:
        return worst_first(line, chart.max_wait, _MOST_LISTED)
    return worst_first(line, _least_wait_to_explain(chart.max_wait), 1)


def _part(since: float, until: float) -> Period | None:
    return Period.between(since, until) if since < until else None


def _active_period(
    database: Database, coverage: Coverage, since: float, until: float, waiting: Sequence[Wait]
) -> tuple[float, float]:
    active = history.active(database, coverage, since, until, coverage.widths_at(since)[0])
    if not active and not waiting:
        return since, until
    first, last = active or (until, until)
    first = max(min([first, *(wait.since for wait in waiting)]), since)
    return first, until if waiting or coverage.until < until else last


def _grid(coverage: Coverage, since: float, until: float) -> _Grid:
    """Choose the widest summaries that fit in a step, or else the narrowest that are still kept."""
    since = min(since, until - _SHORTEST)
    widths = coverage.widths_at(since)
    width = max([widths[0], *(width for width in widths if width <= (until - since) / STEPS)])
    if width > max((until - since) / STEPS, 1):
        # Widen the period to whole summaries. Otherwise all of a summary's activity would be drawn in a part
        # of it.
        since, until = history.whole_periods(since, until, width)
    return _Grid(since, min(until, coverage.now), width)


def _queue_timeline(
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
        _longest_wait_by_step((wait for wait in waits if not wait.paused), grid),
        _longest_wait_by_step((wait for wait in waits if wait.paused), grid),
        dict(sorted(longest.items(), key=lambda item: -item[1])),
    )


def _longest_wait_by_step(waits: Iterable[WaitCell], grid: _Grid) -> list[float]:
    """For each step, return the longest that any of these jobs had waited by its end."""
    # The extra slot is for the waits that went on after the period.
    ready, line = [math.inf] * (STEPS + 1), [0.0] * (STEPS + 1)
    for wait in waits:
        step = max(wait.step, 0)
        ready[step], line[step] = min(ready[step], wait.earliest_ready), max(line[step], wait.longest)
    oldest = math.inf
    for step in reversed(range(STEPS)):
        oldest = min(oldest, ready[step + 1])
        line[step] = max(line[step], grid.since + (step + 1) * grid.step - oldest)
    return line[:STEPS]
