"""How every queue is doing, and whether it keeps to its max_wait."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from shlex import quote

from mainline_jobs.errors import RoutingError, nearest
from mainline_jobs.insight.blame import Blame, Cause, explain_waits
from mainline_jobs.insight.job_facts import Why
from mainline_jobs.insight.queues import LATELY, RECENT, QueueFacts, gather, gather_with_history, with_waiters
from mainline_jobs.insight.text import counted, duration
from mainline_jobs.insight.threads import thread_notes
from mainline_jobs.insight.why import explain_queue
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, waits
from mainline_jobs.store.reading.history import Period
from mainline_jobs.store.reading.schedules import Stalled, stalled


@dataclass(frozen=True)
class Miss:
    """The longest wait past a queue's max_wait: one that is going on, or else the worst recent one."""

    ongoing: bool
    waited: float
    ended_at: datetime
    held_by: Mapping[str, float]  # Each kind's share of the threads in use meanwhile.
    text: str
    kind: str
    tenant: str | None
    causes: Sequence[Cause]


@dataclass(frozen=True)
class QueueStatus:
    name: str
    budget: int | None
    declared_budget: int | None
    overridden: bool
    fleet_limit: int | None
    tenant_limit: int | None
    fair: bool
    max_wait: float | None
    paused: bool
    workers: int
    threads: int
    threads_in_use: int
    threads_stopping: int  # Those in use that belong to workers which are stopping.
    left_running: int  # Jobs whose worker has gone, and that no other has taken back yet.
    threads_stuck: int
    held_by: Mapping[str, int]
    held_by_tenants: Mapping[str, int]
    awaited_by_tenants: Mapping[str, int]  # The ready jobs of those with the most.
    jobs: Mapping[str, int]
    oldest_ready_age: float | None
    done_per_minute: float
    error_rate: float | None
    why: Why
    missed: Miss | None
    needs_attention: bool
    notes: Sequence[str]  # What explains figures that would otherwise not add up.


@dataclass(frozen=True)
class Status:
    at: datetime
    rates_since: datetime
    history_since: datetime
    queues: Sequence[QueueStatus]
    paused_kinds: Sequence[str]
    paused_tenants: Sequence[str]
    workers: int
    stalled_schedules: Sequence[Stalled]


def read_status(database: Database) -> Status:
    period, gathered = gather_with_history(database)
    queues = with_waiters(database, list(gathered.values()))
    misses = _misses(database, period, queues)
    return Status(
        period.until,
        max(period.since, period.until - LATELY),
        period.since,
        [_summarise(queue, period, misses.get(queue.name)) for queue in queues],
        [route.kind for route in fleet.routes(database) if route.paused],
        fleet.paused_tenants(database),
        len({(group.host, group.pid) for queue in queues for group in queue.serving}),
        stalled(database),
    )


def why_queue(database: Database, name: str) -> Why:
    if name.isprintable():
        _, queues = gather_with_history(database, name)
        if name in queues:
            return explain_queue(*with_waiters(database, [queues[name]]))
    if queue_name := next((route.queue for route in fleet.routes(database) if route.kind == name), None):
        raise RoutingError(
            f"{name!r} is a kind. Ask about its queue with `mainline-jobs why {queue_name}`, "
            f"or find one of its jobs with `mainline-jobs list --kind {quote(name)}`."
        )
    hint = nearest(name, gather(database)) or " `mainline-jobs status` lists the queues."
    raise RoutingError(f"{name!r} is neither a job's id nor a queue.{hint}")


def _summarise(queue: QueueFacts, period: Period, missed: Miss | None) -> QueueStatus:
    settings, oldest, why = queue.settings, queue.oldest("ready"), explain_queue(queue)
    done = sum(record.done_lately for record in queue.records)
    failed = sum(record.failed_lately for record in queue.records)
    minutes = max(min(LATELY, period.until - period.since), timedelta(seconds=1)) / timedelta(minutes=1)
    stuck = sum(group.stuck for group in queue.serving)
    stranded = why.reason == "unknown_kind" or (not queue.serving and queue.left_running > 0)
    stranded |= queue.unable is not None
    stranded |= why.reason == "no_worker" and oldest is not None
    return QueueStatus(
        name=queue.name,
        budget=settings.override or settings.budget,
        declared_budget=settings.budget,
        overridden=settings.override is not None,
        fleet_limit=settings.fleet_limit,
        tenant_limit=settings.tenant_limit,
        fair=settings.fair,
        max_wait=settings.max_wait,
        paused=settings.paused,
        workers=len(queue.serving),
        threads=queue.threads,
        threads_in_use=sum(queue.in_use.values()),
        threads_stopping=len(queue.held_in(queue.alive)) - len(queue.on_threads),
        left_running=queue.left_running,
        threads_stuck=stuck,
        held_by=queue.in_use,
        held_by_tenants=dict(queue.in_use_by_tenant.most_common()),
        awaited_by_tenants=queue.awaiting.most,
        jobs=queue.jobs,
        oldest_ready_age=oldest.age if oldest else None,
        done_per_minute=done / minutes,
        error_rate=failed / (done + failed) if done + failed else None,
        why=why,
        missed=missed,
        needs_attention=stranded or stuck > 0 or (missed is not None and missed.ongoing),
        notes=list(thread_notes(queue)),
    )


def _misses(database: Database, period: Period, queues: Sequence[QueueFacts]) -> dict[str, Miss]:
    ongoing = {
        queue.name: oldest
        for queue in queues
        if (oldest := queue.oldest("ready")) and oldest.age > (queue.settings.max_wait or inf)
    }
    late = {queue.name for queue in queues if any(record.late for record in queue.records)} - ongoing.keys()
    found = waits.longest(database, period, late, later=False) if late else []
    found += waits.of_oldest(database, list(ongoing.values()), period.until) if ongoing else []
    worst = {wait.queue: wait for wait in sorted(found, key=lambda wait: wait.seconds) if wait.seconds > 0}
    shortened = period.until - period.since < RECENT
    explained = explain_waits(database, list(worst.values()), queues, period, shortened)
    blames = {blame.wait.queue: blame for blame in explained}
    return {
        queue.name: _miss(queue, blames[queue.name], queue.name in ongoing, period.until)
        for queue in queues
        if queue.name in blames
    }


def _miss(queue: QueueFacts, blame: Blame, ongoing: bool, now: datetime) -> Miss:
    wait, target = blame.wait, duration(queue.settings.max_wait)
    ended_at = datetime.fromtimestamp(wait.until, UTC)
    if ongoing:
        text = f"is missing its max_wait of {target}: {blame.waiter} has waited {duration(wait.seconds)}"
    else:
        text = (
            f"missed its max_wait of {target} for {counted(sum(one.late for one in queue.records), 'job')}, "
            f"at worst {duration(now - ended_at)} ago: {blame.waiter} waited {duration(wait.seconds)}"
        )
    held_by = _shares(queue.holders if ongoing else blame.thread_time)
    text += f" while {blame.text}"
    return Miss(ongoing, wait.seconds, ended_at, held_by, text, wait.kind, wait.tenant, blame.causes)


def _shares(held: Mapping[str, float]) -> dict[str, float]:
    """Each kind's part of the whole, the largest first, without those that round to nothing."""
    total = sum(held.values())
    return {kind: round(part / total, 2) for kind, part in Counter(held).most_common() if part > total / 100}
