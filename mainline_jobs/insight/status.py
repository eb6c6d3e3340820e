"""How every queue is doing, and whether it keeps to its max_wait."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from shlex import quote

from mainline_jobs.errors import RoutingError, nearest
from mainline_jobs.insight.queues import LATELY, QueueFacts, gather, recent_period
from mainline_jobs.insight.text import counted, duration, listed
from mainline_jobs.insight.threads import thread_notes
from mainline_jobs.insight.why import Why, explain_queue
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, history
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


@dataclass(frozen=True)
class QueueStatus:
    name: str
    budget: int | None
    declared_budget: int | None
    overridden: bool
    fleet_limit: int | None
    max_wait: float | None
    paused: bool
    workers: int
    threads: int
    threads_in_use: int
    threads_stopping: int  # Those in use that belong to workers which are stopping.
    left_running: int  # Jobs whose worker has gone, and that no other has taken back yet.
    threads_stuck: int
    held_by: Mapping[str, int]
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
    period = recent_period(database)
    queues = list(gather(database, period).values())
    waits = {queue.name: wait for queue in queues if (wait := _worst_past_wait(queue))}
    held: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, kind, seconds in history.thread_time(database, period, waits) if waits else ():
        held[name][kind] = seconds
    return Status(
        period.until,
        max(period.since, period.until - LATELY),
        period.since,
        [_summarise(queue, period, held[queue.name]) for queue in queues],
        [route.kind for route in fleet.routes(database) if route.paused],
        fleet.paused_tenants(database),
        len({(group.host, group.pid) for queue in queues for group in queue.serving}),
        stalled(database),
    )


def why_queue(database: Database, name: str) -> Why:
    period = recent_period(database)
    if name.isprintable() and (queue := gather(database, period, name).get(name)):
        return explain_queue(queue)
    if queue_name := next((route.queue for route in fleet.routes(database) if route.kind == name), None):
        raise RoutingError(
            f"{name!r} is a kind. Ask about its queue with `mainline-jobs why {queue_name}`, "
            f"or find one of its jobs with `mainline-jobs list --kind {quote(name)}`."
        )
    hint = nearest(name, gather(database, None)) or " `mainline-jobs status` lists the queues."
    raise RoutingError(f"{name!r} is neither a job's id nor a queue.{hint}")


def shares(held: Mapping[str, float]) -> dict[str, float]:
    """Each kind's part of the whole, the largest first, without those that round to nothing."""
    total = sum(held.values())
    return {kind: round(part / total, 2) for kind, part in Counter(held).most_common() if part > total / 100}


def blame(held_by: Mapping[str, float]) -> str:
    if not held_by:
        return "no job held its threads"
    return "its threads were held by " + listed([f"{kind} ({share:.0%})" for kind, share in held_by.items()])


def _summarise(queue: QueueFacts, period: Period, held: Mapping[str, float]) -> QueueStatus:
    settings, oldest, why = queue.settings, queue.oldest("ready"), explain_queue(queue)
    done = sum(record.done_lately for record in queue.records)
    failed = sum(record.failed_lately for record in queue.records)
    minutes = max(min(LATELY, period.until - period.since), timedelta(seconds=1)) / timedelta(minutes=1)
    missed = _ongoing_miss(queue, period.until) or _past_miss(queue, period.until, held)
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
        max_wait=settings.max_wait,
        paused=settings.paused,
        workers=len(queue.serving),
        threads=queue.threads,
        threads_in_use=sum(queue.in_use.values()),
        threads_stopping=len(queue.held_in(queue.alive)) - len(queue.on_threads),
        left_running=queue.left_running,
        threads_stuck=stuck,
        held_by=queue.in_use,
        jobs=queue.jobs,
        oldest_ready_age=oldest.age if oldest else None,
        done_per_minute=done / minutes,
        error_rate=failed / (done + failed) if done + failed else None,
        why=why,
        missed=missed,
        needs_attention=stranded or stuck > 0 or (missed is not None and missed.ongoing),
        notes=list(thread_notes(queue)),
    )


def _ongoing_miss(queue: QueueFacts, now: datetime) -> Miss | None:
    oldest, target = queue.oldest("ready"), queue.settings.max_wait
    if oldest is None or target is None or oldest.age <= target:
        return None
    text = f"is missing its max_wait of {duration(target)}: {oldest.kind} has waited {duration(oldest.age)}"
    held_by = shares(queue.holders)
    if held_by:
        text += f", and its threads are held by {listed(list(held_by))}"
    return Miss(True, oldest.age, now, held_by, text)


def _worst_past_wait(queue: QueueFacts) -> Period | None:
    worst = max((record.worst for record in queue.records if record.worst), default=None)
    if worst is None:
        return None
    waited, ended = worst
    return Period(datetime.fromtimestamp(ended - waited, UTC), datetime.fromtimestamp(ended, UTC))


def _past_miss(queue: QueueFacts, now: datetime, held: Mapping[str, float]) -> Miss | None:
    if (wait := _worst_past_wait(queue)) is None:
        return None
    waited, held_by = (wait.until - wait.since).total_seconds(), shares(held)
    text = (
        f"missed its max_wait of {duration(queue.settings.max_wait)} for "
        f"{counted(sum(record.late for record in queue.records), 'job')}: the longest wait was "
        f"{duration(waited)}, {duration(now - wait.until)} ago, and {blame(held_by)}"
    )
    return Miss(False, waited, wait.until, held_by, text)
