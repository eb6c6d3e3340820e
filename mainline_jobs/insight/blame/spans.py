"""Arithmetic on periods of time. A set of moments is a sorted list of spans that do not touch."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import inf
from typing import TypeVar

Span = tuple[float, float]
Load = tuple[float, float, float]  # A span, and how much of something was in use during it.
T = TypeVar("T", bound=Hashable)

_EPSILON = 1e-6  # A sum of sizes below this is zero but for rounding.


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for since, until in sorted(spans):
        if merged and since <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], until)
        elif since < until:
            merged.append((since, until))
    return merged


def within(spans: Sequence[Span], others: Sequence[Span]) -> list[Span]:
    """Return the moments that are in both sets."""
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
    """Return the moments that are in `spans` and not in `others`."""
    gaps = zip([-inf, *(until for _, until in others)], [*(since for since, _ in others), inf], strict=True)
    return within(spans, [(since, until) for since, until in gaps if since < until])


def length(spans: Iterable[Span]) -> float:
    return sum(until - since for since, until in spans)


def widened(spans: Iterable[Span], before: float, after: float) -> list[Span]:
    return union((since - before, until + after) for since, until in spans)


def crowded(loads: Iterable[Load], at_least: float) -> list[Span]:
    """Return the moments at which the loads add up to `at_least`. They may overlap, and be in any order."""
    changes: defaultdict[float, float] = defaultdict(float)
    for since, until, size in loads:
        changes[since] += size
        changes[until] -= size
    moments = sorted(changes)
    totals = accumulate(changes[moment] for moment in moments)
    return union(span for span, total in zip(pairwise(moments), totals, strict=False) if total >= at_least)


def share_out(spans: Sequence[Span], holdings: Sequence[tuple[T, Load]]) -> dict[T, float]:
    """Divide the spans' seconds among holders. The loads that cover a moment split it by their sizes."""
    starts = [since for since, _ in spans]
    before = [0.0, *accumulate(until - since for since, until in spans)]

    @cache  # Summaries begin and end at only a few moments.
    def covered_by(moment: float) -> float:
        n = bisect_right(starts, moment)
        return before[n] - max(spans[n - 1][1] - moment, 0) if n else 0.0

    changes: list[tuple[float, float, int]] = []
    for number, (_, (since, until, size)) in enumerate(holdings):
        if size > _EPSILON and (start := covered_by(since)) < (end := covered_by(until)):
            changes += (start, size, number), (end, -size, number)
    seconds: defaultdict[T, float] = defaultdict(float)
    # `each` is the seconds that a load of size 1 would have received so far, if it had been there from the
    # start.
    each, last, total = 0.0, 0.0, 0.0
    for moment, change, number in sorted(changes):
        if total > _EPSILON:
            each += (moment - last) / total
        seconds[holdings[number][0]] -= change * each
        last, total = moment, total + change
    return seconds
