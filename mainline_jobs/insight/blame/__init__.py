"""Why a job waited: the one answer that `status`, the Overview and the Timeline all give."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from mainline_jobs.insight.blame import words
from mainline_jobs.insight.blame.causes import HANDOVER, Cause, Evidence, split
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store import Database
from mainline_jobs.store.reading import history, waits
from mainline_jobs.store.reading.history import Period
from mainline_jobs.store.reading.waits import Circumstance, RunRow, Wait

__all__ = ["Blame", "Cause", "explain_waits"]

MOST_RUNS = 15_000  # Shared among the waits that are explained together.
_FEWEST_RUNS = 500


@dataclass(frozen=True)
class Blame:
    wait: Wait
    causes: Sequence[Cause]  # The largest first.
    thread_time: Mapping[str, float]  # The seconds that each kind ran meanwhile, in the way or not.

    @property
    def waiter(self) -> str:
        return self.wait.kind + (f" for tenant {self.wait.tenant}" if self.wait.tenant else "")

    @property
    def text(self) -> str:
        return words.describe(self.wait, self.causes)

    @property
    def crowded_out(self) -> bool:
        """Whether most of the wait was for what other kinds held."""
        return sum(cause.share for cause in self.causes if cause.kind not in (None, self.wait.kind)) > 0.5


def explain_waits(
    database: Database,
    chosen: Sequence[Wait],
    queues: Iterable[QueueFacts],
    found_in: Period,
    shortened: bool,
) -> list[Blame]:
    """Each wait is explained from its own start, whatever period it was found in.

    That period is affordable, perhaps by being `shortened`, which mostly spares counting the attempts again.
    """
    if not chosen:
        return []
    gone = [group.id for queue in queues for group in queue.groups if group.health == "gone"]
    recorded_since = waits.recorded_since(database)
    circumstances = waits.circumstances(database, chosen, gone)
    before = [_reach(wait, circumstances) for wait in chosen]
    since = min(wait.since - seconds for wait, seconds in zip(chosen, before, strict=True))
    until = max(wait.until for wait in chosen)
    period = Period(datetime.fromtimestamp(since, UTC), datetime.fromtimestamp(until, UTC))
    if period.since >= found_in.since or (shortened and period.until == found_in.until):
        period = Period(max(found_in.since, period.since), period.until)
    else:
        period = history.affordable(database, period)
    most = max(MOST_RUNS // len(chosen), _FEWEST_RUNS)

    blames = []
    for wait, runs in zip(chosen, waits.runs(database, period, chosen, before, most), strict=True):
        read_since = runs[-1].ended if len(runs) == most else period.since.timestamp()
        causes = split(Evidence(wait, circumstances, runs, recorded_since, read_since))
        blames.append(Blame(wait, causes, _thread_time(wait, runs)))
    return blames


def _reach(wait: Wait, circumstances: Iterable[Circumstance]) -> float:
    """For how long before a wait a start of its kind may still have counted."""
    return HANDOVER + max((one.period for one in circumstances if one.name == wait.kind), default=0.0)


def _thread_time(wait: Wait, runs: Iterable[RunRow]) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for run in runs:
        if run.ended > wait.since:
            seconds[run.kind] += min(run.ended, wait.until) - max(run.started, wait.since)
    return seconds
