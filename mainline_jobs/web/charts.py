"""The geometry of the charts. Every one is 100 by 100, and the page stretches it to fit."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, groupby, zip_longest

from mainline_jobs.insight.blame import Blame, words
from mainline_jobs.insight.timeline import STEPS, QueueTimeline
from mainline_jobs.store.reading.history import Period

_COLOURS = 8
_MOST_SLOTS = 40
_LEGEND, _LONGEST_LEGEND = 12, 40
_STEP = 100 / STEPS
_TICKS = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400)


@dataclass(frozen=True)
class ThreadMark:
    """One rectangle in the bar that shows who holds a queue's threads."""

    x: float
    width: float
    kind: str | None  # None for free threads.
    colour: str


@dataclass(frozen=True)
class Band:
    """One kind in a queue's chart: SVG paths for the threads that it held and for its waits."""

    kind: str
    colour: str
    area: str
    dots: str


@dataclass(frozen=True)
class Part:
    """One cause of a wait, as a segment of the bar under a chart."""

    x: float
    width: float
    colour: str
    label: str


@dataclass(frozen=True)
class QueueChart:
    """Everything that the Timeline draws for one queue. The lines and areas are SVG paths."""

    timeline: QueueTimeline
    bands: Sequence[Band]
    unheard_area: str  # On top of the bands: the threads that silent workers may have held.
    legend: Mapping[str, str]  # Each kind's colour. Those that waited come first.
    named: int  # How many of the legend's kinds are shown before the rest are folded away.
    bars: Sequence[Sequence[Part]]  # A bar of causes for each wait that is explained.
    top_threads: int
    top_wait: float
    wait_line: str
    paused_line: str  # It may run off the top, so that a long pause does not flatten the other waits.
    target_y: float | None
    late_area: str  # Between the target and the waits that passed it.


def colours(kinds: Iterable[str]) -> dict[str, str]:
    """Choose each kind's colour from a hash of its name, or the next free one. Past eight, kinds are grey."""
    chosen: dict[str, str] = {}
    for kind in kinds:
        start = zlib.crc32(kind.encode())
        choices = (f"c{(start + n) % _COLOURS}" for n in range(_COLOURS))
        chosen[kind] = next((colour for colour in choices if colour not in chosen.values()), "other")
    return chosen


def thread_bar(held_by: Mapping[str, int], threads: int) -> list[ThreadMark]:
    """Return a rectangle for each thread or, if there are too many threads to see, for each kind."""
    palette = colours(held_by)
    runs: list[tuple[str | None, int]] = [*held_by.items(), (None, threads - sum(held_by.values()))]
    if threads <= _MOST_SLOTS:
        runs = [(kind, 1) for kind, count in runs for _ in range(count)]
    slots, x = [], 0.0
    for kind, count in runs:
        if count > 0:
            width = count / threads * 100
            colour = "free" if kind is None else palette[kind]
            slots.append(ThreadMark(round(x, 2), round(max(width - 0.8, 0.2), 2), kind, colour))
            x += width
    return slots


def queue_chart(timeline: QueueTimeline, unknown: Sequence[tuple[float, float]]) -> QueueChart:
    """`unknown` has the x and the width of each part of the period that is not known."""
    totals = [sum(step) for step in zip(*timeline.threads.values(), timeline.unheard, strict=True)]
    # Half a thread is subtracted, because a prefetched job briefly overlaps the one before it.
    top_threads = max(timeline.capacity, math.ceil(max(totals, default=0) - 0.5), 1)
    # The scale reaches at least a second, or trivial waits would fill the chart.
    shown = (
        timeline.waits
        if max(timeline.waits) > (timeline.max_wait or 1)
        else [*timeline.waits, *timeline.paused_waits]
    )
    top_wait = _round_up(max(max(shown) * 1.05, (timeline.max_wait or 0) * 1.5 or 1))

    def wait_y(seconds: float) -> float:
        return round(max(100 - seconds / top_wait * 100, 0), 1)

    def stacked(floor: Sequence[float], threads: Sequence[float]) -> list[float]:
        return [max(y - held / top_threads * 100, 0) for y, held in zip(floor, threads, strict=True)]

    bands, floor = [], [100.0] * STEPS
    # There are few colours, so they go in turn to the kinds that caused waits, that waited, and that were
    # busiest.
    blamed = [cause.kind for blame in timeline.blames for cause in blame.causes[:3] if cause.kind]
    turns = chain.from_iterable(zip_longest(blamed, timeline.waited, timeline.threads))
    palette = colours(dict.fromkeys(kind for kind in turns if kind is not None))
    for kind in timeline.threads:
        roof = stacked(floor, timeline.threads[kind])
        waits = timeline.started_after.get(kind, {})
        dots = "".join(f"M{(n + 0.5) * _STEP:.2f} {wait_y(wait)}h0" for n, wait in waits.items())
        bands.append(Band(kind, palette[kind], _between(floor, roof), dots))
        floor = roof
    unheard = _between(floor, stacked(floor, timeline.unheard)) if any(timeline.unheard) else ""

    def points(waits: Iterable[float]) -> list[str]:
        return [f"{(n + 0.5) * _STEP:.2f},{wait_y(wait)}" for n, wait in enumerate(waits)]

    # The line has a gap where the history is missing, since a line at zero would claim that nothing waited.
    known = [not any(x <= (n + 0.5) * _STEP <= x + width for x, width in unknown) for n in range(STEPS)]
    wait_line = _line(
        points(timeline.waits), [sure or wait > 0 for sure, wait in zip(known, timeline.waits, strict=True)]
    )
    paused_line = _line(points(timeline.paused_waits), [wait > 0 for wait in timeline.paused_waits])
    target_y, late_area = None, ""
    if (target := timeline.max_wait) is not None:
        target_y, late = wait_y(target), points(max(wait, target) for wait in timeline.waits)
        late_area = f"M{_STEP / 2:.2f},{target_y} {' '.join(late)}V{target_y}Z"
    legend = {kind: palette[kind] for kind in (*timeline.waited, *palette)}
    named = min(max(len(timeline.waited) + 3, _LEGEND), _LONGEST_LEGEND)
    bars = [_bar(blame, palette) for blame in timeline.blames]
    return QueueChart(
        timeline,
        bands,
        unheard,
        legend,
        named,
        bars,
        top_threads,
        top_wait,
        wait_line,
        paused_line,
        target_y,
        late_area,
    )


def _line(points: Sequence[str], drawn: Sequence[bool]) -> str:
    """A path through the points that are drawn, with gaps for the others."""
    runs = groupby(zip(points, drawn, strict=True), key=lambda point: point[1])
    return "".join("M" + " ".join(point for point, _ in run) + "h0" for is_drawn, run in runs if is_drawn)


def _bar(blame: Blame, palette: Mapping[str, str]) -> list[Part]:
    parts, x = [], 0.0
    for cause in chain.from_iterable(words.by_reason(blame.causes)):
        width = cause.share * 100
        if cause.kind is not None:
            colour = palette.get(cause.kind, "other")
        else:
            colour = "free" if cause.reason in words.NOT_KNOWN else "rule"
        parts.append(
            Part(round(x, 2), round(max(width - 0.6, 0.2), 2), colour, words.describe(blame.wait, [cause]))
        )
        x += width
    return parts


def _between(floor: Sequence[float], roof: Sequence[float]) -> str:
    """Return the SVG path of the area between two stepped lines."""
    there = "".join(f"V{y:.1f}H{(n + 1) * _STEP:.2f}" for n, y in enumerate(roof))
    back = "".join(f"V{y:.1f}H{n * _STEP:.2f}" for n, y in reversed(list(enumerate(floor))))
    return f"M0 {floor[0]:.1f}{there}{back}Z"


def _round_up(seconds: float) -> float:
    """Round up to a figure that reads well in the unit that it will be shown in."""
    unit = 3600 if seconds > 7200 else 60 if seconds > 100 else 1
    power: float = 10 ** math.floor(math.log10(seconds / unit))
    return next(n * power * unit for n in (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 15) if n * power * unit >= seconds)


def stretches(period: Period, parts: Iterable[Period]) -> list[tuple[float, float]]:
    """Return the x and the width of each part of a period, widened where it would be too narrow to see."""
    found = []
    for part in parts:
        width = max(part.seconds / period.seconds * 100, _STEP)
        x = (part.since - period.since).total_seconds() / period.seconds * 100
        found.append((round(min(x, 100 - width), 2), round(width, 2)))
    return found


def time_ticks(period: Period) -> list[tuple[float, str]]:
    """Round times within a period, each with its x."""
    since, span = period.since.timestamp(), (period.until - period.since).total_seconds()
    gap = next((gap for gap in _TICKS if span / gap <= 6), math.ceil(span / 6 / 86_400) * 86_400)
    ticks = []
    for number in range(math.ceil(since / gap), math.floor((since + span) / gap) + 1):
        time = datetime.fromtimestamp(round(number * gap, 2), UTC)
        if gap < 1:
            label = f"{time:%M:%S.%f}"[:-4]
        else:
            label = (
                f"{time:%H:%M:%S}" if gap < 60 else f"{time:%H:%M}" if gap < 43_200 else f"{time:%d %b %Hh}"
            )
        if 3 < (x := (number * gap - since) / span * 100) < 97:
            ticks.append((round(x, 2), label))
    return ticks
