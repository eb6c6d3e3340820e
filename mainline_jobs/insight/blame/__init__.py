"""Why a job waited: the one answer that `status`, the Overview and the Timeline all give.

The summaries say who held the threads, however many jobs ran. Single attempts say it more exactly, so they
are used where they are few enough to read, and add up to what the summaries say.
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

# Single attempts, shared among the waits that are explained together: how many are looked through, and used.
MOST_SCANNED, MOST_USED = 60_000, 15_000
_MOST_EXPLAINED = 30  # But each queue's first wait always is.
_MOST_PERIODS = 200  # Summaries across one wait.
_WHOLE = 0.98  # Attempts are taken to be all there if they add up to this much of the summaries.


@dataclass(frozen=True)
class Blame:
    wait: Wait
    causes: Sequence[Cause] = ()  # The largest first. None, if too many other waits came before it.
    # The seconds that each kind ran meanwhile, in the way or not.
    thread_time: Mapping[str, float] = field(default_factory=dict)

    @property
    def waiter(self) -> str:
        return self.wait.kind + (f" for tenant {self.wait.tenant}" if self.wait.tenant else "")

    @property
    def text(self) -> str:
        """What follows "it waited 10 s", with the space between."""
        return f" while {words.describe(self.wait, self.causes)}" if self.causes else ""

    @property
    def crowded_out(self) -> bool:
        """Whether most of the wait was for what other kinds, or other tenants of its kind, held."""
        wait, share = self.wait, 0.0
        for cause in self.causes:
            if cause.kind == wait.kind:
                share += sum(part for tenant, part in cause.tenants.items() if tenant != wait.tenant)
            elif cause.kind is not None:
                share += cause.share
        return share > 0.5


def worst_first(waits: Iterable[Wait], least: float, most: int, *, ongoing_first: bool = False) -> list[Wait]:
    """Of one queue's waits that are longer than `least`, the worst of each kind and tenant.

    A wait that would have been short enough but for a pause comes after the others, so that it hides none.
    One kind's many tenants do not hide another kind either.
    """

    def rank(wait: Wait) -> tuple[bool, bool, float, str, str]:
        chosen = wait.unchosen <= least
        seconds = round(wait.seconds if chosen else wait.unchosen, 3)
        return chosen, ongoing_first and not wait.ongoing, -seconds, wait.kind, wait.tenant or ""

    worst: dict[tuple[str, str | None], Wait] = {}
    for wait in sorted((wait for wait in waits if wait.seconds > least), key=rank):
        worst.setdefault((wait.kind, wait.tenant), wait)
    seen: Counter[tuple[bool, str]] = Counter()
    turns = {}
    for wait in worst.values():
        chosen = wait.unchosen <= least
        turns[wait] = seen[chosen, wait.kind], chosen
        seen[chosen, wait.kind] += 1
    by_turn = sorted(turns, key=lambda wait: (turns[wait][1], turns[wait][0]))
    return sorted(by_turn[:most], key=rank)


def explain_waits(
    database: Database, known: Coverage, lines: Mapping[str, Sequence[Wait]], queues: Iterable[QueueFacts]
) -> dict[str, list[Blame]]:
    """Each queue's waits, in their order. A wait is explained whole, whatever period it was found in."""
    turns = sorted(((n, wait) for line in lines.values() for n, wait in enumerate(line)), key=lambda x: x[0])
    chosen = [wait for place, (turn, wait) in enumerate(turns) if turn == 0 or place < _MOST_EXPLAINED]
    blames = dict(zip(chosen, _explain(database, known, chosen, queues), strict=True)) if chosen else {}
    return {queue: [blames.get(wait) or Blame(wait) for wait in line] for queue, line in lines.items()}


def _explain(
    database: Database, known: Coverage, waits: Sequence[Wait], queues: Iterable[QueueFacts]
) -> Iterable[Blame]:
    gone = [group.id for queue in queues for group in queue.groups if group.health == "gone"]
    recorded_since = evidence.recorded_since(database)
    circumstances = evidence.circumstances(database, waits, gone)
    scopes = [_scope(wait, circumstances, known) for wait in waits]
    summed = evidence.summaries(database, known, scopes)
    singles = evidence.attempts(database, scopes, MOST_SCANNED // len(waits), MOST_USED // len(waits))
    for wait, scope, uses, attempts in zip(waits, scopes, summed, singles, strict=True):
        span, width = (known.since, inf if known.until == known.now else known.until), scope.width
        if attempts.uses is not None and _are_all_there(attempts, uses, scope):
            uses, width = attempts.uses, 0
        elif width > max(1, wait.seconds / 2):  # Those who held the threads around it may not have during it.
            uses, span = [], (0, 0)
        causes = split(Evidence(wait, circumstances, uses, width, recorded_since, span))
        yield Blame(wait, causes, _thread_time(wait, uses))


def _scope(wait: Wait, circumstances: Iterable[Circumstance], known: Coverage) -> Scope:
    # For this long before the wait, a start of its kind may still have counted towards a rate.
    rates = [one for one in circumstances if one.name == wait.kind and one.sort.endswith("rate_limit")]
    reach = max((rate.period for rate in rates), default=0.0)
    widths = known.widths_at(wait.since)
    width = next((width for width in widths if wait.seconds <= width * _MOST_PERIODS), widths[-1])
    since = wait.since - HANDOVER
    return Scope(wait.queue, wait.kind, wait.key_hash, since - reach, since, wait.until, width)


def _are_all_there(attempts: Attempts, summed: Sequence[Use], scope: Scope) -> bool:
    """Some may have been pruned, discarded or erased, or be beyond those that were looked through."""
    since = scope.in_whole_periods().since
    seconds = sum(use.threads * (use.until - use.since) for use in summed if use.since >= since)
    starts = sum(use.starts for use in summed)
    return attempts.thread_seconds >= seconds * _WHOLE - 0.01 and attempts.starts >= starts * _WHOLE


def _thread_time(wait: Wait, uses: Iterable[Use]) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for use in uses:
        if (overlap := min(use.until, wait.until) - max(use.since, wait.since)) > 0:
            seconds[use.kind] += overlap * use.threads
    return seconds
