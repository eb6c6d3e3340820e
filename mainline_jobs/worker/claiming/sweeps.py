"""Reading the lanes of a kind that has too many for a survey, one page in a trip.

A sweep goes through the kind's lanes in the order of the index, by priority and then by tenant, and then
starts another lap. Until it has been past a priority, there may be unseen jobs at it, so less urgent ones
must wait.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

from mainline_jobs.store.claims import FoundLane
from mainline_jobs.worker.claiming import tuning
from mainline_jobs.worker.claiming.lanes import KnownLane, Lanes

_START = (-(2**31), "")
_LEAST_URGENT = 2**31


@dataclass
class Sweep:
    priority_limit: float  # No job of the queue that is less urgent than this may start yet.
    cursor: tuple[int, str] = _START  # The last lane that it read.
    # Whether lanes are known to be missing from the cache. Otherwise it only looks for late commits, slowly.
    incomplete: bool = True
    missing_behind: float = inf  # The most urgent priority at which a lane behind the cursor may be missing.
    promising: bool = True  # False from the end of a lap until a page opens a lane.
    empty_claims: int = 0  # Recent claims that found a lane empty, minus those that got jobs.


class Sweeps:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.by_kind: dict[str, Sweep] = {}
        self._read_at = self._cost = 0.0  # Of the last page.

    def keep_only(self, last_priorities: Mapping[str, int]) -> None:
        """Sweep the kinds that a survey did not finish. Each comes with the priority that it reached."""
        self.by_kind = {kind: sweep for kind, sweep in self.by_kind.items() if kind in last_priorities}
        for kind, priority in last_priorities.items():
            self.by_kind.setdefault(kind, Sweep(priority_limit=priority - 1))

    def priority_limit(self, now: float) -> float:
        kinds = self._lanes.kinds
        limits = [
            one.priority_limit for kind, one in self.by_kind.items() if kinds[kind].stopped_until <= now
        ]
        return min(limits, default=inf)

    def restart_complete(self) -> None:
        """Restart the sweeps that had finished, because new lanes may have opened anywhere."""
        for sweep in self.by_kind.values():
            if not sweep.incomplete:
                sweep.cursor, sweep.incomplete = _START, True

    def start_over(self) -> None:
        """Restart the finished sweeps, and make those under way do another lap, as after a resume."""
        self.restart_complete()
        for sweep in self.by_kind.values():
            sweep.promising = True
            if sweep.cursor != _START:
                sweep.missing_behind = min(sweep.missing_behind, _LEAST_URGENT)

    def next_page(self, now: float, *, idle: bool) -> tuple[float, str | None]:
        """When to read a page, and of which kind. `idle` says that the known lanes leave threads free."""
        lanes = self._lanes
        most = tuning.MOST_LANES if lanes.fair and not idle else inf
        sweeps = {
            name: sweep
            for name, sweep in self.by_kind.items()
            if (kind := lanes.kinds[name]).stopped_until <= now and len(kind.open) < most
        }
        if not sweeps:
            return inf, None
        urgent = {name: sweep for name, sweep in sweeps.items() if sweep.incomplete}
        name = min(urgent or sweeps, key=lambda name: sweeps[name].priority_limit)
        if idle and any(sweep.promising for sweep in urgent.values()):
            return self._read_at, name
        share = tuning.URGENT_SWEEP_SHARE if urgent else tuning.SCAN_SHARE / 2
        return self._read_at + self._cost / share, name

    def note_page(self, kind: str, page: Sequence[FoundLane], opened: bool, cost: float, now: float) -> None:
        """Move the kind's sweep past a page. `opened` says that the page had a new lane."""
        self._read_at, self._cost = now, cost
        if kind not in self.by_kind:
            return
        sweep = self.by_kind[kind] = self.by_kind.pop(kind)  # It goes to the back, so that kinds take turns.
        sweep.promising |= opened
        last = FoundLane(*page[-1]) if len(page) == tuning.PAGE else None
        if last and last.priority <= sweep.missing_behind:
            sweep.cursor = (last.priority, last.tenant)
            if sweep.priority_limit < inf:
                # A fair queue may serve the tenants seen so far. Any other must first find its oldest job.
                sweep.priority_limit = last.priority if self._lanes.fair else last.priority - 1
        elif sweep.missing_behind < inf:
            sweep.cursor, sweep.missing_behind = _START, inf
        else:
            self.by_kind[kind] = Sweep(priority_limit=inf, incomplete=False, promising=False)

    def note_claim(self, lane: KnownLane, jobs: int) -> None:
        """A claim has taken this many jobs from a lane of a swept kind, or has found it empty."""
        if not self._lanes.fair:
            return  # Such a queue keeps every lane, to know which has the oldest job.
        sweep, open_lanes = self.by_kind[lane.kind], self._lanes.kinds[lane.kind].open
        sweep.empty_claims = max(sweep.empty_claims + (-1 if jobs else 1), 0)
        if sweep.empty_claims > 2 * tuning.SPARE_LANES:
            # Other workers have emptied these lanes. Reading pages is quicker than trying each in turn.
            sweep.empty_claims = 0
            self._drop(sweep, list(open_lanes))
        elif lane.waiting and sweep.incomplete and len(open_lanes) >= tuning.MOST_LANES:
            self._drop(sweep, [lane])  # It has had its turn, and makes room for one that has not.

    def _drop(self, sweep: Sweep, dropped: list[KnownLane]) -> None:
        """Close lanes that may still have jobs. The sweep finds them again, in this lap or the next."""
        for lane in dropped:
            self._lanes.close(lane)
            sweep.incomplete = sweep.promising = True
            sweep.missing_behind = min(sweep.missing_behind, lane.priority)
            sweep.priority_limit = min(sweep.priority_limit, lane.priority)
