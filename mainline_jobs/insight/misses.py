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

_MOST_LISTED = 5  # For each queue.
_SUMMARY_WIDTH = 10  # We read the last hour from the summaries of this many seconds.


@dataclass(frozen=True)
class Miss:
    """One kind's and tenant's wait past `max_wait`: the one that goes on, or else the worst recent one."""

    ongoing: bool
    waited: float
    ended_at: datetime
    held_by: Mapping[str, float]  # Each kind's share of the threads in use meanwhile.
    text: str
    kind: str
    tenant: str | None
    causes: Sequence[Cause]


def read_misses(
    database: Database, coverage: Coverage, since: float, queues: Sequence[QueueFacts]
) -> dict[str, list[Miss]]:
    """Return each queue's missed waits, with ongoing ones first and those that a pause explains last."""
    targets = {queue.name: queue.settings.max_wait or inf for queue in queues}
    ready = [count for queue in queues for count in queue.job_counts if count.state == "ready"]
    found = waits.ongoing(
        database, [count for count in ready if count.age > targets[count.queue]], coverage.now
    )
    # We read ended waits after ongoing ones. A wait that ends in between is then seen twice, and is not lost.
    late = [queue.name for queue in queues if any(record.late for record in queue.records)]
    if late := [*late, *(wait.queue for wait in found)]:
        found += waits.ended(database, coverage, since, coverage.now, _SUMMARY_WIDTH, late)
    by_queue = defaultdict(list)
    for wait in found:
        by_queue[wait.queue].append(wait)
    worst = {name: _choose_waits(by_queue[name], target) for name, target in targets.items()}
    blames = explain_waits(database, coverage, worst, queues)
    return {queue.name: _misses(queue, blames[queue.name], coverage.now) for queue in queues}


def history_notes(coverage: Coverage) -> list[str]:
    """Return a warning if the summaries are too far behind to cover the present."""
    if coverage.until == coverage.now:
        return []
    behind = duration(coverage.now - coverage.until)
    return [f"the summaries are {behind} behind, so that time's done jobs and missed waits are not known yet"]


def _choose_waits(queue_waits: Sequence[waits.Wait], target: float) -> list[waits.Wait]:
    """Choose the waits to list. We always include an ongoing one if we can, since it needs attention."""
    listed = worst_first(queue_waits, target, _MOST_LISTED, ongoing_first=True)
    if not any(wait.ongoing for wait in listed):
        listed += worst_first([wait for wait in queue_waits if wait.ongoing], target, 1)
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
            # The count is for the whole queue, so we give it only once.
            count, late = counted(late, "job"), 0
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
