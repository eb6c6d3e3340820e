"""How far back the next scan of an index starts.

A job that moves on leaves a dead index entry until the next vacuum, which an open transaction holds off.
A scan from the start must step over them all, so most scans begin where the last one ended. Rows do turn up
behind that place (a late commit, a hand-back), so scans also look back, as often as that stays cheap: on a
healthy table, every few milliseconds.
"""

EVERYTHING = float("inf")
# Spans that find the rows of a transaction that took long to commit, or a moment.
LATE_COMMITS = (2.0, 0.02)
# Each way of looking for ready jobs takes at most this share of the group's time. Other scans get less.
SHARE = 0.02
# About what a scan costs beyond the seconds that the database reports.
_OVERHEAD = 20e-6


class LookBack:
    def __init__(self, *spans: float, share: float) -> None:
        """`spans` are the seconds to look back by, longest first, besides everything."""
        self._share = share
        self._due = dict.fromkeys((EVERYTHING, *spans), 0.0)
        self._last_cost = dict.fromkeys(self._due, 0.0)
        self.shortest = min(self._due)

    def span(self, now: float) -> float | None:
        """The longest that is due."""
        for span, due in self._due.items():
            if due <= now:
                return span
        return None

    def note(self, span: float, seconds: float, now: float, least: float = 0.0) -> None:
        """`least` is what any of the scans must cost, for the live rows that it reads."""
        # The lesser of the last two, so that one stall of the database does not pass for a bloated index.
        cost = min(seconds, self._last_cost[span])
        self._last_cost[span] = seconds
        for other in self._due:
            if other == span:
                self._due[other] = now + (max(cost, least) + _OVERHEAD) / self._share
            elif other < span:
                nearer = min(cost, self._last_cost[other])
                self._due[other] = now + (max(nearer, least) + _OVERHEAD) / self._share

    def at_once(self) -> None:
        self._due[EVERYTHING] = 0.0

    def next_beyond(self, span: float) -> float:
        """When a scan is due that would see what one with this span has passed over."""
        return min((due for other, due in self._due.items() if other > span), default=float("inf"))
