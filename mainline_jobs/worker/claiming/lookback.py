"""How far back the next scan of an index starts.

A job that changes state leaves a dead index entry until the next vacuum, and an open transaction holds vacuum
off. A scan from the start must step over all of those entries, so most scans begin where the last one ended.
But a row can turn up behind that place, when its transaction commits late. So scans also look further back,
as often as they can within a fixed share of the time. On a healthy table that is every few milliseconds.

When looking back is slow it is done less often. A job with a late commit or an unusual priority then waits
that much longer to be seen. A rescue or an operator's change makes a group scan everything at once.
"""

from math import inf

from mainline_jobs.worker.claiming import tuning

EVERYTHING = inf


class LookBack:
    """A span is how many seconds before the last scan the next one starts. Each span has its own timer."""

    def __init__(self, *spans: float, share: float) -> None:
        """`spans` are the ones besides `EVERYTHING`, longest first."""
        self._share = share
        self._due = dict.fromkeys((EVERYTHING, *spans), 0.0)
        self._last_cost = dict.fromkeys(self._due, 0.0)
        self.shortest = min(self._due)
        self._halfway = 0.0  # Between the last scan and the next of the shortest span.

    def span(self, now: float) -> float | None:
        """The longest span that is due."""
        for span, due in self._due.items():
            if due <= now:
                return span
        return None

    def note(self, span: float, seconds: float, now: float, rows: int = 0) -> None:
        """Record that a scan took `seconds`, and put off the next of this span and of all shorter ones.

        `rows` is the number of rows that a scan of any span has to read.
        """
        # Use the lesser of the last two costs, so that one stall is not mistaken for a bloated index.
        cost = min(seconds, self._last_cost[span])
        self._last_cost[span] = seconds
        for covered, last_cost in self._last_cost.items():
            if covered <= span:
                likely = max(min(cost, last_cost), rows * tuning.ROW_COST) + tuning.SCAN_OVERHEAD
                self._due[covered] = now + likely / self._share
        self._halfway = (now + self._due[self.shortest]) / 2

    def scan_sooner(self) -> None:
        """Halve the wait for the next short scan. Repeated calls do not shorten it further."""
        self._due[self.shortest] = min(self._due[self.shortest], self._halfway)

    def scan_everything_next(self) -> None:
        self._due[EVERYTHING] = 0.0

    def next_beyond(self, span: float) -> float:
        """When a scan is due that would see what one with this span has missed."""
        return min((due for other, due in self._due.items() if other > span), default=inf)
