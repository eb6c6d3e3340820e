"""The jobs that other workers are running in a group's queue, as of the last count.

The fair order goes by these counts. Limits do not: the database counts afresh for those, and only needs to be
told where its scan can start.
"""

from collections import Counter
from math import inf

from mainline_jobs.store.claims import BEGINNING, Counted
from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.lookback import EVERYTHING, LookBack


class RunningCounts:
    def __init__(self) -> None:
        self.by_lane: Counter[tuple[str, str]] = Counter()  # By kind and tenant.
        self.by_kind: Counter[str] = Counter()
        self.total = 0
        # Every running job was either claimed after `since`, or is named in `before`.
        self.since = BEGINNING
        self.before: list[str] = []
        self._since_by_own_clock = BEGINNING
        self._look_back = LookBack(0.0, share=tuning.SCAN_SHARE / 2)
        self._counted_at = -inf

    def due(self, now: float) -> str | None:
        """The count to ask for, if it is time for one."""
        span = self._look_back.span(now)
        return None if span is None else "full" if span == EVERYTHING else "recent"

    def is_stale(self, now: float) -> bool:
        return now - self._counted_at > tuning.STALE_AFTER

    def age(self, now: float) -> float:
        """Return the most seconds that have passed since `since`, by the worker's monotonic clock.

        A limit needs an exact count, and the database's clock may be set back. So a request gives the scan's
        start both as a time and as this age, and the database takes the earlier.
        """
        return now - self._since_by_own_clock

    def learn(self, asked: str | None, counted: Counted, asked_at: float, now: float) -> None:
        self.by_lane, self.by_kind = Counter(), Counter()
        for kind, tenant, jobs in counted["others"]:
            self.by_lane[kind, tenant] = jobs
            self.by_kind[kind] += jobs
        self.total = self.by_kind.total()
        self.since, self.before = counted["since"], counted["before"]
        self._since_by_own_clock = asked_at - counted["age"]
        self._counted_at = now
        self._look_back.note(EVERYTHING if asked == "full" else 0.0, counted["seconds"], now, self.total)
