"""Working out why a job waited. `status`, the Overview and the Timeline all show this answer.

The summaries say who held the threads, however many jobs ran. The rows of single attempts are more exact, so
we use those instead when there are few enough to read, and when their totals match the summaries'.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from mainline_jobs.insight.blame import words
from mainline_jobs.insight.blame.causes import HANDOVER, Cause, Evidence, split
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store import Database
from mainline_jobs.store.reading import evidence
from mainline_jobs.store.reading.evidence import Attempts, Circumstance, Scope, Use
from mainline_jobs.store.reading.history import Coverage
from mainline_jobs.store.reading.waits import Wait

__all__ = ["Blame", "Cause", "explain_waits", "worst_first"]

# The most attempts that we scan and use. The waits that we explain together share these equally.
MOST_SCANNED, MOST_USED = 60_000, 15_000
_MOST_EXPLAINED = 30  # The most waits that we explain, but we always explain each queue's first.
_MOST_PERIODS = 200  # The most summaries that we read across one wait.
# If the attempts add up to this share of the summaries, we assume that none is missing.
_COMPLETE_SHARE = 0.98


@dataclass(frozen=True)
class Blame:
    """One wait, with its causes."""

    wait: Wait
    causes: Sequence[Cause] = ()  # The largest first. It is empty for a wait past `_MOST_EXPLAINED`.
    # The seconds that each kind ran during the wait, whether or not it caused the wait.
    thread_time: Mapping[str, float] = field(default_factory=dict)

    @property
    def waiter(self) -> str:
        return self.wait.kind + (f" for tenant {self.wait.tenant}" if self.wait.tenant else "")

    @property
    def text(self) -> str:
        """The clause that follows "it waited 10 s", with its leading space."""
        return f" while {words.describe(self.wait, self.causes)}" if self.causes else ""

    @property
    def crowded_out(self) -> bool:
        """Whether most of the wait was for threads that other kinds, or other tenants of its kind, held."""
        wait, share = self.wait, 0.0
        for cause in self.causes:
            if cause.kind == wait.kind:
                share += sum(part for tenant, part in cause.tenants.items() if tenant != wait.tenant)
            elif cause.kind is not None:
                share += cause.share
        return share > 0.5


def worst_first(waits: Iterable[Wait], least: float, most: int, *, ongoing_first: bool = False) -> list[Wait]:
    """Return up to `most` of a queue's waits of over `least` seconds: the worst for each kind and tenant.

    A wait that would have been short enough but for a pause comes last, so that it cannot hide the others.
    Every kind gets one wait before any gets a second, so that a kind with many tenants cannot hide them
    either.
    """

    def rank(wait: Wait) -> tuple[bool, bool, float, str, str]:
        by_pause = wait.unchosen <= least
        seconds = round(wait.seconds if by_pause else wait.unchosen, 3)
        return by_pause, ongoing_first and not wait.ongoing, -seconds, wait.kind, wait.tenant or ""

    worst: dict[tuple[str, str | None], Wait] = {}
    for wait in sorted((wait for wait in waits if wait.seconds > least), key=rank):
        worst.setdefault((wait.kind, wait.tenant), wait)
    seen: Counter[tuple[bool, str]] = Counter()
    turns = {}
    for wait in worst.values():
        by_pause = wait.unchosen <= least
        turns[wait] = seen[by_pause, wait.kind], by_pause
        seen[by_pause, wait.kind] += 1
    by_turn = sorted(turns, key=lambda wait: (turns[wait][1], turns[wait][0]))
    return sorted(by_turn[:most], key=rank)


def explain_waits(
    database: Database,
    coverage: Coverage,
    by_queue: Mapping[str, Sequence[Wait]],
    queues: Iterable[QueueFacts],
) -> dict[str, list[Blame]]:
    """Explain each queue's waits, in order. We explain all of a wait, even outside the period shown."""
    turns = sorted(
        ((n, wait) for waits in by_queue.values() for n, wait in enumerate(waits)), key=lambda x: x[0]
    )
    chosen = [wait for place, (turn, wait) in enumerate(turns) if turn == 0 or place < _MOST_EXPLAINED]
    blames = dict(zip(chosen, _explain(database, coverage, chosen, queues), strict=True)) if chosen else {}
    return {queue: [blames.get(wait) or Blame(wait) for wait in waits] for queue, waits in by_queue.items()}


def _explain(
    database: Database, coverage: Coverage, waits: Sequence[Wait], queues: Iterable[QueueFacts]
) -> Iterable[Blame]:
    gone = [group.id for queue in queues for group in queue.groups if group.health == "gone"]
    recorded_since = evidence.recorded_since(database)
    circumstances = evidence.circumstances(database, waits, gone)
    scopes = [_scope(wait, circumstances, coverage) for wait in waits]
    summed = evidence.summaries(database, coverage, scopes)
    singles = _single_attempts(database, scopes, summed)
    for wait, scope, uses in zip(waits, scopes, summed, strict=True):
        span, width = (coverage.since, inf if coverage.until == coverage.now else coverage.until), scope.width
        if scope in singles:
            uses, width = singles[scope], 0
        # The summaries are too wide: a kind that ran in one may not have run during the wait.
        elif width > max(1, wait.seconds / 2):
            uses, span = [], (0, 0)
        causes = split(Evidence(wait, circumstances, uses, width, recorded_since, span))
        yield Blame(wait, causes, _thread_time(wait, uses))


def _scope(wait: Wait, circumstances: Iterable[Circumstance], coverage: Coverage) -> Scope:
    """Choose the period and the width of summaries to read for one wait."""
    # A start that came this long before the wait may still have counted towards the kind's rate limit.
    rates = [one for one in circumstances if one.name == wait.kind and one.sort.endswith("rate_limit")]
    reach = max((rate.period for rate in rates), default=0.0)
    widths = coverage.widths_at(wait.since)
    width = next((width for width in widths if wait.seconds <= width * _MOST_PERIODS), widths[-1])
    since = wait.since - HANDOVER
    return Scope(wait.queue, wait.kind, wait.key_hash, since - reach, since, wait.until, width)


def _single_attempts(
    database: Database, scopes: Sequence[Scope], summed: Sequence[Sequence[Use]]
) -> dict[Scope, list[Use]]:
    """Return the attempts of those scopes whose attempts are few enough to read, and all still there."""
    scanned, used = MOST_SCANNED // len(scopes), MOST_USED // len(scopes)
    small = {
        scope: uses
        for scope, uses in zip(scopes, summed, strict=True)
        if sum(use.starts for use in uses) <= scanned
    }
    found = evidence.attempts(database, list(small), scanned, used) if small else []
    return {
        scope: attempts.uses
        for scope, attempts in zip(small, found, strict=True)
        if attempts.uses is not None and _are_all_there(attempts, small[scope], scope)
    }


def _are_all_there(attempts: Attempts, summed: Sequence[Use], scope: Scope) -> bool:
    """Return whether the attempts match the summaries. Some may be deleted, or beyond our scan."""
    since = scope.in_whole_periods().since
    seconds = sum(use.threads * (use.until - use.since) for use in summed if use.since >= since)
    starts = sum(use.starts for use in summed)
    return (
        attempts.thread_seconds >= seconds * _COMPLETE_SHARE - 0.01
        and attempts.starts >= starts * _COMPLETE_SHARE
    )


def _thread_time(wait: Wait, uses: Iterable[Use]) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for use in uses:
        if (overlap := min(use.until, wait.until) - max(use.since, wait.since)) > 0:
            seconds[use.kind] += overlap * use.threads
    return seconds
