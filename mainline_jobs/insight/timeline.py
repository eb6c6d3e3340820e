"""Who held each queue's threads over a period, and how long jobs waited meanwhile."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from mainline_jobs.insight.queues import RECENT, QueueFacts, gather
from mainline_jobs.insight.status import shares
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, history
from mainline_jobs.store.reading.fleet import Settings
from mainline_jobs.store.reading.history import Cell, Period

STEPS = 120
_SHORTEST = timedelta(milliseconds=120)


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
    held_by: Mapping[str, float]  # During the longest wait.
    starved: Sequence[str]  # The kinds that waited past the target while another held most of the threads.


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
    period = history.affordable(database, asked)
    shortened = period != asked
    queues = gather(database, None)
    waiting = {
        name: now - timedelta(seconds=pile.age) for name, q in queues.items() if (pile := q.oldest("ready"))
    }
    if span is None and not shortened and (active := history.active(database, period)):
        since = max(min([active.since, *waiting.values()]), period.since)
        period = Period(since, until if waiting else active.until)
    period = Period(min(period.since, period.until - _SHORTEST), period.until)

    step = (period.until - period.since) / STEPS
    cells = defaultdict(list)
    for cell in history.cells(database, period, STEPS):
        cells[cell.queue].append(cell)
    waiting_from = {
        name: (since - period.since) / step for name, since in waiting.items() if since < period.until
    }
    lanes = [
        lane(
            queues.get(name) or QueueFacts(Settings(name)),
            cells[name],
            step.total_seconds(),
            waiting_from.get(name),
        )
        for name in sorted({*cells, *waiting_from})
    ]
    lanes.sort(key=lambda lane: (not lane.missed, -sum(map(sum, lane.threads.values()))))
    return Timeline(period, shortened, lanes, sorted(queues.keys() - {lane.queue for lane in lanes}))


def lane(queue: QueueFacts, cells: Sequence[Cell], step: float, waiting_from: float | None) -> QueueTimeline:
    """`waiting_from` is when, in steps, the oldest job that is still waiting became ready."""
    # Each list has a slot past the end, for what happened after the period.
    threads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * (STEPS + 1))
    started_after: defaultdict[str, dict[int, float]] = defaultdict(dict)
    ready = [math.inf] * STEPS + [math.inf if waiting_from is None else waiting_from]
    for cell in cells:
        held = threads[cell.kind]
        for number in range(cell.first, cell.last):
            held[number] += cell.attempts
        held[cell.first] -= cell.starts - cell.attempts * cell.first
        held[cell.last] += cell.ends - cell.attempts * cell.last
        ready[cell.first] = min(ready[cell.first], cell.earliest_ready)
        if cell.first < STEPS and cell.longest_wait is not None:
            longest = started_after[cell.kind]
            longest[cell.first] = max(longest.get(cell.first, 0.0), cell.longest_wait)

    waits = [0.0] * STEPS
    oldest = math.inf
    for number in reversed(range(STEPS)):
        oldest = min(oldest, ready[number + 1])
        ended = (longest.get(number, 0.0) for longest in started_after.values())
        waits[number] = max(0.0, (number + 1 - oldest) * step, *ended)

    worst = waits.index(max(waits))
    during = slice(max(worst + 1 - math.ceil(waits[worst] / step), 0), worst + 1)
    held_by = shares({kind: sum(held[during]) for kind, held in threads.items()})
    settings = queue.settings
    target = math.inf if settings.max_wait is None else settings.max_wait
    late = [kind for kind, longest in started_after.items() if max(longest.values()) > target]
    return QueueTimeline(
        queue.name,
        min(queue.threads or settings.override or settings.budget or 0, settings.fleet_limit or 2**31),
        settings.max_wait,
        {kind: held[:STEPS] for kind, held in sorted(threads.items(), key=lambda item: -sum(item[1]))},
        dict(started_after),
        waits,
        waits[worst] > target,
        held_by,
        sorted(kind for kind in late if held_by.get(kind, 0) < 0.5 < max(held_by.values(), default=0)),
    )
