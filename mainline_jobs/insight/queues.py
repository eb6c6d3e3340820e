"""Reading all the facts that explain a queue's waits into one value, `QueueFacts`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from math import inf
from typing import TypeVar

from mainline_jobs.model import STATES
from mainline_jobs.store import Database
from mainline_jobs.store.reading import backlog, fleet, gathering, history, limits, step_waits, tenants
from mainline_jobs.store.reading.backlog import JobCount, Running
from mainline_jobs.store.reading.fleet import GroupRow, RouteRow, Settings, TroubleRow
from mainline_jobs.store.reading.history import Period, Record
from mainline_jobs.store.reading.limits import RateUse
from mainline_jobs.store.reading.tenants import Awaiting

RECENT = timedelta(hours=1)  # For missed targets, done jobs and how long a kind takes.
LATELY = timedelta(minutes=5)  # For throughput and the error rate.
# After this many seconds, a live worker has either started a prefetched job or handed it back.
_PREFETCH_LASTS = 1.0

T = TypeVar("T", GroupRow, Running, JobCount, Record, TroubleRow)


@dataclass(frozen=True)
class QueueFacts:
    """One queue's settings, workers and jobs at one moment.

    `job_counts` has its waiting and failed jobs by kind and state. `records` has each kind's totals for the
    last hour, and `troubles` has the errors that its groups report.
    """

    settings: Settings
    groups: Sequence[GroupRow] = ()
    running: Sequence[Running] = ()
    job_counts: Sequence[JobCount] = ()
    records: Sequence[Record] = ()
    routes: Mapping[str, RouteRow] = field(default_factory=dict)  # Of every kind, since a job can be moved.
    troubles: Sequence[TroubleRow] = ()
    pause_ends: Mapping[tuple[str, str], datetime] = field(default_factory=dict)  # By scope and name.
    # Only `with_waiters` fills in the next three: the tenants that wait, and the two below.
    awaiting: Awaiting = field(default_factory=Awaiting)
    first_rates: Sequence[RateUse] = ()  # The tenant rate limits on the first job of `awaiting`.
    # If no job is ready, this counts the scheduled jobs that wait for a signal, an event, called jobs or more
    # sends.
    listening: Mapping[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.settings.name

    @cached_property
    def serving(self) -> list[GroupRow]:
        """The groups that may yet start a job."""
        return [group for group in self.groups if group.health != "gone" and not group.stopping]

    @cached_property
    def failing(self) -> dict[str, TroubleRow]:
        """The errors of the groups that cannot claim, by group."""
        return {trouble.group: trouble for trouble in self.troubles if not trouble.claiming}

    @property
    def claim_error(self) -> TroubleRow | None:
        """One group's error, if no group of the queue can claim."""
        if all(group.id in self.failing for group in self.serving):
            return next(iter(self.failing.values()), None)
        return None

    @cached_property
    def threads(self) -> int:
        """How many threads the queue has. If some groups can claim, we leave out the others' idle threads."""
        failing = [] if self.claim_error else [group for group in self.serving if group.id in self.failing]
        return sum(group.budget for group in self.serving if group not in failing) + len(
            self.jobs_on_threads_of(failing)
        )

    @cached_property
    def on_threads(self) -> list[Running]:
        """The jobs that hold the threads of the serving groups."""
        return self.jobs_on_threads_of(self.serving)

    @cached_property
    def alive(self) -> list[GroupRow]:
        """The groups that may be running a job, also those that are stopping."""
        return [group for group in self.groups if group.health != "gone"]

    def jobs_on_threads_of(self, groups: Iterable[GroupRow]) -> list[Running]:
        """Return the jobs that hold these groups' threads. Prefetched jobs are claimed, but hold none."""
        free = Counter({group.id: group.budget for group in groups})
        live = {group.id for group in self.groups if group.health == "live"}
        holding = []
        for job in self.running:
            # Jobs that started before a budget was lowered keep their threads.
            started = not job.ahead or (job.elapsed > _PREFETCH_LASTS and job.worker in live)
            if job.worker in free and (started or free[job.worker] > 0):
                free[job.worker] -= 1
                holding.append(job)
        return holding

    @property
    def left_running(self) -> int:
        """How many running jobs have lost their worker, and wait for another to rescue them."""
        alive = {group.id for group in self.alive}
        return sum(job.worker not in alive for job in self.running)

    @property
    def holders(self) -> dict[str, int]:
        """How many of the serving groups' threads each kind holds, the most first."""
        return dict(Counter(job.kind for job in self.on_threads).most_common())

    @property
    def in_use(self) -> dict[str, int]:
        """Like `holders`, but including the threads of workers that are stopping."""
        return dict(Counter(job.kind for job in self.jobs_on_threads_of(self.alive)).most_common())

    @property
    def in_use_by_tenant(self) -> Counter[str]:
        return Counter(job.tenant for job in self.jobs_on_threads_of(self.alive) if job.tenant)

    @property
    def paused_jobs(self) -> int:
        """How many ready jobs belong to paused tenants."""
        return sum(count.paused for count in self.job_counts)

    @property
    def full_tenants(self) -> list[str]:
        """The tenants that are running as many jobs as their limit allows."""
        running = Counter(job.tenant for job in self.running if job.tenant)
        return [tenant for tenant, jobs in running.items() if jobs >= (self.settings.limit_of(tenant) or inf)]

    @cached_property
    def durations(self) -> dict[str, float]:
        return {one.kind: one.mean_duration for one in self.records if one.mean_duration is not None}

    @cached_property
    def jobs(self) -> dict[str, int]:
        counts = dict.fromkeys(STATES, 0)
        for count in self.job_counts:
            counts[count.state] += count.jobs
        return counts | {"running": len(self.running), "done": sum(record.done for record in self.records)}

    def oldest(self, state: str) -> JobCount | None:
        return max(
            (count for count in self.job_counts if count.state == state),
            key=lambda count: count.age,
            default=None,
        )

    def route(self, kind: str) -> RouteRow:
        return self.routes.get(kind) or RouteRow(kind, None)

    def knows(self, kind: str) -> bool:
        return any(kind in group.kinds for group in self.serving)

    def may_start(self, kind: str) -> bool:
        route = self.route(kind)
        return self.knows(kind) and not (route.paused or (route.limit and route.limit.paused))


def gather(database: Database, only: str | None = None, *, count: bool = True) -> dict[str, QueueFacts]:
    """Read every queue that is declared or has jobs, or `only` one.

    `count=False` leaves out `job_counts`, since counting a large backlog is slow.
    """
    return _gather(database, only, backlog.job_counts(database, only) if count else (), ())


def gather_with_history(
    database: Database, only: str | None = None, *, count: bool = True
) -> tuple[Period, dict[str, QueueFacts]]:
    """Like `gather`, with each queue's `records` for the last hour. Also return the period covered."""
    known = history.coverage(database)
    since = max(known.now - RECENT.total_seconds(), known.since)
    with ThreadPoolExecutor(1) as aside:  # Both parts are slow, so they are read at once.
        counting = aside.submit(backlog.job_counts, database, only) if count else None
        records = history.records(database, known, since, known.now - LATELY.total_seconds())
    period = Period.between(since, known.now)
    return period, _gather(database, only, counting.result() if counting else (), records)


def _gather(
    database: Database, only: str | None, all_job_counts: Iterable[JobCount], all_records: Iterable[Record]
) -> dict[str, QueueFacts]:
    settings = {queue.name: queue for queue in fleet.settings(database)}
    routes = {route.kind: route for route in fleet.routes(database)}
    job_counts, records = _by_queue(all_job_counts), _by_queue(all_records)
    running = _by_queue(backlog.running(database, only))
    groups = _by_queue(fleet.workers(database))
    troubles = _by_queue(fleet.troubles(database))
    pause_ends = {(end.scope, end.name): end.until for end in limits.pause_ends(database)}
    return {
        name: _with_raised_budgets(
            QueueFacts(
                settings.get(name) or Settings(name),
                groups[name],
                running[name],
                job_counts[name],
                records[name],
                routes,
                troubles[name],
                pause_ends,
            )
        )
        for name in sorted({*settings, *job_counts, *running, *records, *groups, *troubles})
        if only in (None, name)
    }


def _with_raised_budgets(queue: QueueFacts) -> QueueFacts:
    """Correct the budgets of groups that have applied a higher one, but have not yet sent a heartbeat."""
    wanted = queue.settings.override or queue.settings.budget or 0
    started = Counter(job.worker for job in queue.running if not job.ahead)

    def up_to_date(group: GroupRow) -> GroupRow:
        budget = min(wanted, group.max_budget or wanted)
        return replace(group, budget=budget) if group.budget < min(budget, started[group.id]) else group

    return replace(queue, groups=list(map(up_to_date, queue.groups)))


def with_waiters(database: Database, queues: Sequence[QueueFacts]) -> list[QueueFacts]:
    """Add the tenants that wait in each queue, and the counts of its suspended jobs."""
    names = [queue.name for queue in queues if queue.jobs["ready"]]
    awaiting = {one.queue: one for one in tenants.awaiting(database, names)} if names else {}
    idle = [queue.name for queue in queues if queue.jobs["scheduled"] and not queue.jobs["ready"]]
    listening, gathered = step_waits.listening(database, idle), gathering.counts(database, idle)

    def completed(queue: QueueFacts) -> QueueFacts:
        if queue.name not in awaiting:
            return replace(queue, listening=listening.get(queue.name, {}) | gathered.get(queue.name, {}))
        first = awaiting[queue.name].first
        rates = []
        if first and queue.route(first.kind).rated_by_tenant:
            rates = limits.tenant_rates(database, first.kind, first.tenant)
        return replace(queue, awaiting=awaiting[queue.name], first_rates=rates)

    return list(map(completed, queues))


def _by_queue(rows: Iterable[T]) -> defaultdict[str, list[T]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.queue].append(row)
    return grouped
