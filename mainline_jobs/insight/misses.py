"""The waits that have passed their queue's max_wait, each with whose it was and why."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf

from mainline_jobs.insight.blame import Blame, Cause, explain_waits, worst_first
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.text import counted, duration
from mainline_jobs.store import Database
from mainline_jobs.store.reading import waits
from mainline_jobs.store.reading.history import Coverage

_MOST_LISTED = 5  # In each queue.
_WIDTH = 10  # Of the summaries that an hour is read from.


@dataclass(frozen=True)
class Miss:
    """One kind's and tenant's wait past the target: one that is going on, or else their worst recent one."""

    ongoing: bool
    waited: float
    ended_at: datetime
    held_by: Mapping[str, float]  # Each kind's share of the threads in use meanwhile.
    text: str
    kind: str
    tenant: str | None
    causes: Sequence[Cause]


def read_misses(
    database: Database, known: Coverage, since: float, queues: Sequence[QueueFacts]
) -> dict[str, list[Miss]]:
    """For every queue. Those that no pause explains come first, and of either sort the ongoing ones."""
    targets = {queue.name: queue.settings.max_wait or inf for queue in queues}
    ready = [pile for queue in queues for pile in queue.piles if pile.state == "ready"]
    found = waits.ongoing(database, [pile for pile in ready if pile.age > targets[pile.queue]], known.now)
    # After those that go on, so that a wait which ends between the two is in both rather than in neither.
    late = [queue.name for queue in queues if any(record.late for record in queue.records)]
    if late := [*late, *(wait.queue for wait in found)]:
        found += waits.ended(database, known, since, known.now, _WIDTH, late)
    lines = defaultdict(list)
    for wait in found:
        lines[wait.queue].append(wait)
    worst = {name: _listed(lines[name], target) for name, target in targets.items()}
    blames = explain_waits(database, known, worst, queues)
    return {queue.name: _misses(queue, blames[queue.name], known.now) for queue in queues}


def history_notes(known: Coverage) -> list[str]:
    if known.until == known.now:
        return []
    behind = duration(known.now - known.until)
    return [f"the summaries are {behind} behind, so that time's done jobs and missed waits are not known yet"]


def _listed(line: Sequence[waits.Wait], target: float) -> list[waits.Wait]:
    """With one that is going on if there is any, since that is what calls for attention."""
    listed = worst_first(line, target, _MOST_LISTED, ongoing_first=True)
    if not any(wait.ongoing for wait in listed):
        listed += worst_first([wait for wait in line if wait.ongoing], target, 1)
    return listed


def _misses(queue: QueueFacts, blames: Sequence[Blame], now: float) -> list[Miss]:
    misses, target = [], duration(queue.settings.max_wait)
    late = sum(record.late for record in queue.records)
    for blame in blames:
        wait = blame.wait
        waited, ago = f"waited {duration(wait.seconds)}{blame.text}", duration(now - wait.until)
        if wait.ongoing:
            text = f"is missing its max_wait of {target}: {blame.waiter} has {waited}"
        elif late:
            count, late = counted(late, "job"), 0  # It is the whole queue's, so it is given once.
            text = f"missed its max_wait of {target} for {count}, at worst {ago} ago: {blame.waiter} {waited}"
        else:
            text = f"missed its max_wait of {target}, {ago} ago: {blame.waiter} {waited}"
        held_by = _shares(queue.holders if wait.ongoing else blame.thread_time)
        ended_at = datetime.fromtimestamp(wait.until, UTC)
        misses.append(
            Miss(wait.ongoing, wait.seconds, ended_at, held_by, text, wait.kind, wait.tenant, blame.causes)
        )
    return misses


def _shares(held: Mapping[str, float]) -> dict[str, float]:
    """Each kind's part of the whole, the largest first, without those that round to nothing."""
    total = sum(held.values())
    return {kind: round(part / total, 2) for kind, part in Counter(held).most_common() if part > total / 100}
