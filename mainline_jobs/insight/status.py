"""How every queue is doing, and whether it keeps to its max_wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from shlex import quote

from mainline_jobs.errors import RoutingError, nearest
from mainline_jobs.insight.job_facts import Why
from mainline_jobs.insight.misses import Miss, history_notes, read_misses
from mainline_jobs.insight.queues import LATELY, QueueFacts, gather, gather_with_history, with_waiters
from mainline_jobs.insight.shared_limits import LimitStatus, limit_status
from mainline_jobs.insight.threads import thread_notes
from mainline_jobs.insight.why import cannot_claim, explain_queue
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, history, limits
from mainline_jobs.store.reading.history import Period
from mainline_jobs.store.reading.limits import OwnLimit, PauseEnd
from mainline_jobs.store.reading.schedules import Stalled, count_paused, stalled


@dataclass(frozen=True)
class QueueStatus:
    """One queue in `status`. `status --help` describes the fields, which are public as JSON."""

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
    awaited_by_tenants: Mapping[str, int]  # The ready jobs of the tenants that have the most.
    jobs: Mapping[str, int]
    oldest_ready_age: float | None
    done_per_minute: float
    error_rate: float | None
    why: Why
    missed: Miss | None  # The first of `misses`.
    misses: Sequence[Miss]
    needs_attention: bool
    notes: Sequence[str]  # Sentences that explain figures which would otherwise seem wrong.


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
    paused_schedules: int
    limits: Sequence[LimitStatus]
    pause_ends: Sequence[PauseEnd]
    tenant_limits: Sequence[OwnLimit]


def read_status(database: Database) -> Status:
    period, gathered = gather_with_history(database)
    queues = with_waiters(database, list(gathered.values()))
    coverage = history.coverage(database)
    misses = read_misses(database, coverage, period.since.timestamp(), queues)
    lately = Period(fleet.working_since(database, max(period.since, period.until - LATELY)), period.until)
    return Status(
        period.until,
        lately.since,
        period.since,
        [_summarise(queue, lately, misses[queue.name], history_notes(coverage)) for queue in queues],
        [route.kind for route in fleet.routes(database) if route.paused],
        fleet.paused_tenants(database),
        len({(group.host, group.pid) for queue in queues for group in queue.serving}),
        stalled(database),
        count_paused(database),
        [limit_status(limit, queues) for limit in limits.shared_limits(database)],
        limits.pause_ends(database),
        limits.own_limits(database),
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


def _summarise(
    queue: QueueFacts, lately: Period, misses: Sequence[Miss], notes: Sequence[str]
) -> QueueStatus:
    settings, oldest, why = queue.settings, queue.oldest("ready"), explain_queue(queue)
    done = sum(record.done_lately for record in queue.records)
    failed = sum(record.failed_lately for record in queue.records)
    minutes = max(lately.until - lately.since, timedelta(seconds=1)) / timedelta(minutes=1)
    stuck = sum(group.stuck for group in queue.serving)
    stranded = why.reason == "unknown_kind" or (not queue.serving and queue.left_running > 0)
    stranded |= bool(queue.failing)
    stranded |= why.reason == "no_worker" and oldest is not None
    errors = [cannot_claim(trouble).text for trouble in queue.failing.values()]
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
        threads_stopping=len(queue.jobs_on_threads_of(queue.alive)) - len(queue.on_threads),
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
        missed=next(iter(misses), None),
        misses=misses,
        needs_attention=stranded or stuck > 0 or any(miss.ongoing for miss in misses),
        notes=[*thread_notes(queue), *(error for error in errors if error not in why.text), *notes],
    )
