"""What other workers run in a group's queue, as of the last count."""

from collections import Counter

from mainline_jobs.store.claims import BEGINNING, Counted
from mainline_jobs.worker.claiming.lookback import EVERYTHING, SHARE, LookBack

# Threads are not dealt by a count that is more than this many seconds old.
_FRESH = 0.1
# The least that counting one running job takes, in seconds.
_ROW = 1e-6


class Census:
    def __init__(self) -> None:
        self.by_lane: dict[tuple[str, str], int] = {}  # By kind and tenant.
        self.by_kind: Counter[str] = Counter()
        self.total = 0
        # Every running job started since then, or is one of these.
        self.since = BEGINNING
        self.before: list[str] = []
        self._since_by_own_clock = BEGINNING
        self._back = LookBack(1.0, share=SHARE / 2)
        self._counted_at = float("-inf")

    def due(self, now: float) -> str | None:
        """The count to ask for, if it is time for one."""
        span = self._back.span(now)
        return None if span is None else "full" if span == EVERYTHING else "recent"

    def is_stale(self, now: float) -> bool:
        return now - self._counted_at > _FRESH

    def age(self, now: float) -> float:
        """At most how long ago `since` was, which holds even if the database's clock is set back."""
        return now - self._since_by_own_clock

    def learn(self, asked: str | None, counted: Counted, asked_at: float, now: float) -> None:
        self.by_lane, self.by_kind = {}, Counter()
        for kind, tenant, jobs in counted["others"]:
            self.by_lane[kind, tenant] = jobs
            self.by_kind[kind] += jobs
        self.total = self.by_kind.total()
        self.since, self.before = counted["since"], counted["before"]
        self._since_by_own_clock = asked_at - counted["age"]
        self._counted_at = now
        span = EVERYTHING if asked == "full" else self._back.shortest
        self._back.note(span, counted["seconds"], now, least=self.total * _ROW)
