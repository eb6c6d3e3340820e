"""Sets of moments, as sorted lists of spans that do not touch."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from math import inf
from typing import TypeVar

Span = tuple[float, float]
T = TypeVar("T", bound=Hashable)


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for since, until in sorted(spans):
        if merged and since <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], until)
        elif since < until:
            merged.append((since, until))
    return merged


def within(spans: Sequence[Span], others: Sequence[Span]) -> list[Span]:
    common, n = [], 0
    for since, until in spans:
        while n < len(others) and others[n][0] < until:
            if others[n][1] > since:
                common.append((max(since, others[n][0]), min(until, others[n][1])))
            if others[n][1] > until:
                break
            n += 1
    return common


def without(spans: Sequence[Span], others: Sequence[Span]) -> list[Span]:
    gaps = zip([-inf, *(until for _, until in others)], [*(since for since, _ in others), inf], strict=True)
    return within(spans, [(since, until) for since, until in gaps if since < until])


def length(spans: Iterable[Span]) -> float:
    return sum(until - since for since, until in spans)


def crowded(spans: Sequence[Span], at_least: int) -> list[Span]:
    """The moments that so many of these spans cover, which may overlap and be in any order."""
    starts, ends = sorted(since for since, _ in spans), sorted(until for _, until in spans)
    # So many are open from the time that start number n + at_least has come, until end number n + 1 does.
    return union(zip(starts[at_least - 1 :], ends, strict=False))


def share_out(spans: Sequence[Span], holdings: Sequence[tuple[T, float, float]]) -> dict[T, float]:
    """The spans' seconds, with each moment split evenly among the holdings that cover it."""
    starts = [since for since, _ in spans]
    before = [0.0, *accumulate(until - since for since, until in spans)]

    def covered_by(moment: float) -> float:
        n = bisect_right(starts, moment)
        return before[n] - max(spans[n - 1][1] - moment, 0) if n else 0.0

    changes: list[tuple[float, int, int]] = []
    for number, (_, since, until) in enumerate(holdings):
        if (start := covered_by(since)) < (end := covered_by(until)):
            changes += (start, 1, number), (end, -1, number)
    seconds: defaultdict[T, float] = defaultdict(float)
    # `each` is what one holding would have got by now, had it been there from the start.
    each, last, count = 0.0, 0.0, 0
    for moment, change, number in sorted(changes):
        if count:
            each += (moment - last) / count
        seconds[holdings[number][0]] -= change * each
        last, count = moment, count + change
    return seconds
