"""Where in the ready index a group's next claim starts.

A claimed job leaves a dead index entry until the next vacuum, and a claim from the head of the queue must
step over them all. So a claim starts at the last claimed position. Jobs do appear behind it (a late commit,
a hand-back, a higher priority), so claims also look back, as often as that stays cheap: on a healthy
table, nearly every time.
"""

from collections.abc import Mapping, Sequence

from mainline_jobs.kinds import Kind
from mainline_jobs.store.claims import START, Claimed, Lane, Position, Report

# Seconds to look back: over the whole index, and far enough for late commits while that is too slow.
_SPANS = (float("inf"), 2.0)
# Each look back takes at most this share of the group's time.
_SHARE = 0.03


class Bookmark:
    def __init__(self, queue: str, kinds: Mapping[str, Kind]) -> None:
        self._queue = queue
        self._kinds = kinds
        self._positions: dict[str, Position] = {}
        self._due = dict.fromkeys(_SPANS, 0.0)
        self._costs: dict[float, float] = {}
        self._span = 0.0
        self._asked = False

    def look_back(self) -> None:
        """Old jobs may be ready again, after a rescue or an operator's change. Any thread may call this."""
        self._asked = True

    def lanes(self, now: float) -> list[Lane]:
        if self._asked:
            self._asked, self._due[_SPANS[0]] = False, now
        self._span = next((span for span in _SPANS if self._due[span] <= now), 0.0)
        if self._span == _SPANS[0]:
            # Every kind, because any of them may have been pinned or moved to this queue.
            starts = dict.fromkeys(self._kinds, START)
        else:
            starts = {
                kind: Position(at.priority, at.run_at - self._span) for kind, at in self._positions.items()
            }
        return [Lane(kind, start, self._kinds[kind].rate) for kind, start in starts.items()]

    def advance(self, rows: Sequence[Claimed], report: Report, now: float) -> None:
        if report["scan_seconds"] is None:
            return
        # The lesser of the last two, so that one stall of the database does not pass for a bloated index.
        cost = min(report["scan_seconds"], self._costs.get(self._span, 0.0))
        self._costs[self._span] = report["scan_seconds"]
        for span in _SPANS:
            if span <= self._span:
                self._due[span] = now + cost / _SHARE
        if self._span == _SPANS[0]:
            self._positions = {
                name: Position(kind.priority, report["now"] - 0.1)
                for name, kind in list(self._kinds.items())
                if kind.actor.queue_name == self._queue
            }
        for kind, (priority, at) in report["heads"].items():
            self._positions[kind] = Position(int(priority), at)
        for kind, last in {row.kind: row for row in rows}.items():
            self._positions[kind] = Position(last.priority, last.run_at)

    def look_back_at(self) -> float:
        """When to claim again to see what the last claim may have passed over."""
        return min((self._due[span] for span in _SPANS if span > self._span), default=float("inf"))
