"""The `plan` command, which replays the history to predict the waits under other budgets and routes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from math import inf

from mainline_jobs.insight.plan.advice import (
    KindPlan,
    SlowNeighbour,
    Spread,
    slow_neighbours,
    smallest_budget,
    spread,
    threads,
)
from mainline_jobs.insight.plan.history import History, assemble
from mainline_jobs.insight.plan.omissions import not_modelled
from mainline_jobs.insight.plan.proposal import Changes, Setup, count_workers, destinations, propose
from mainline_jobs.insight.plan.replay import Flow, Rate, Replay, Rules
from mainline_jobs.insight.queues import QueueFacts, gather
from mainline_jobs.insight.text import counted, duration, listed
from mainline_jobs.routing import Queue
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet, limits, retention
from mainline_jobs.store.reading import plan as reading

__all__ = ["Changes", "Plan", "QueuePlan", "Spread", "make_plan", "read_plan"]

MOST_ATTEMPTS = 1_000_000
FEWEST_ATTEMPTS = 20  # With fewer, a p95 is only the longest wait.
_DAY = 86_400


@dataclass(frozen=True)
class QueuePlan:
    name: str
    budget: int
    workers: int
    threads: int
    max_wait: float | None
    attempts: int
    enough_history: bool
    actual_wait: Spread
    predicted_wait: Spread
    meets_max_wait: bool | None
    recommended_budget: int | None
    advice: str | None
    kinds: list[KindPlan]


@dataclass(frozen=True)
class Plan:
    since: datetime | None
    until: datetime | None
    attempts: int
    enough_history: bool  # Whether at least one queue has enough attempts to judge by.
    pickup: float  # Typical seconds from ready to started, when a thread is free.
    handover: float  # Typical seconds from one job's end to the start of the job that waited for its thread.
    queues: list[QueuePlan]
    slow_neighbours: list[SlowNeighbour]
    notes: list[str]


def read_plan(database: Database, changes: Changes, within: timedelta | None = None) -> Plan:
    """Read the current settings and the history, and replay the history with `changes` applied."""
    facts, routes = gather(database), fleet.routes(database)
    rates: dict[str, list[Rate]] = {}
    tenant_rates: dict[str, list[Rate]] = {}
    for rule in limits.rate_rules(database):
        (tenant_rates if rule.per_tenant else rates).setdefault(rule.kind, []).append(
            (rule.count, rule.period)
        )
    queues = {}
    for name, queue in facts.items():
        if (declared := queue.settings).budget:
            max_wait = timedelta(seconds=declared.max_wait) if declared.max_wait else None
            queues[name] = Queue(
                name,
                declared.override or declared.budget,
                declared.fleet_limit,
                max_wait,
                declared.tenant_limit,
                declared.fair,
            )
    current = Setup(
        queues,
        {route.kind: route.queue for route in routes if route.queue},
        {name: len(queue.serving) for name, queue in facts.items() if queue.serving},
        rates,
        tenant_rates,
    )
    recorded = reading.attempts(database, within, MOST_ATTEMPTS)
    capped = {
        name for name, queue in facts.items() if queue.settings.tenant_limit or queue.settings.own_limits
    }
    sharing = {route.kind for route in routes if route.limit}
    limited = {
        Flow(one.queue, one.kind) for one in recorded if one.queue in capped or one.kind in tenant_rates
    }
    history = assemble(recorded, reading.children(database), sharing.union(rates), limited)
    plan = make_plan(history, current, changes)
    for name, keep in sorted(retention.kept_for(database, "done").items()):
        if name in queues and plan.since and plan.until and keep < plan.until - plan.since:
            plan.notes.append(
                f"{name} keeps only {duration(keep)} of history, so its earlier load is unknown."
            )
    plan.notes.extend(_notes_on_current_state(facts, changes))
    plan.notes.extend(not_modelled(recorded, sharing, facts, rates.keys() | tenant_rates.keys()))
    return plan


def make_plan(history: History, current: Setup, changes: Changes) -> Plan:
    """Replay the history with `changes` applied, and advise on each queue. It makes no queries."""
    proposed = propose(current, changes, history)
    queue_of = destinations(history, current, proposed)
    workers = count_workers(history, proposed, queue_of)
    pools = {name: threads(queue, queue.budget, workers[name]) for name, queue in proposed.queues.items()}
    rules = Rules(queue_of, pools, proposed.rates, history.handover, proposed.tenant_rates, proposed.queues)
    attempts = [attempt for attempt in history.attempts if attempt.flow in queue_of]
    replay = Replay(rules).run(attempts)

    used = sorted(set(queue_of.values()))
    queues = [_plan_queue(proposed.queues[name], workers[name], history, rules, replay) for name in used]
    slow = [
        found
        for queue in queues
        if queue.enough_history
        for found in slow_neighbours(proposed.queues[queue.name], queue.kinds)
    ]
    since = datetime.fromtimestamp(attempts[0].ready, UTC) if attempts else None
    until = datetime.fromtimestamp(max(attempt.ended for attempt in attempts), UTC) if attempts else None

    notes = []
    if since is None or until is None:
        notes.append("Too little history: no job has finished yet. Let the workers run, then plan again.")
    else:
        if few := [queue.name for queue in queues if not queue.enough_history] + sorted(pools.keys() - used):
            notes.append(
                f"Too little history for {listed(few, 12)}: advice takes {FEWEST_ATTEMPTS} attempts."
            )
        if (span := (until - since).total_seconds()) < _DAY:
            notes.append(f"The history covers {duration(span)}, so it may lack the day's peak.")
    if len(history.attempts) >= MOST_ATTEMPTS:
        notes.append(f"Only the latest {MOST_ATTEMPTS:,} attempts are replayed.")
    if unrouted := sorted({kind for _, kind in history.flows.keys() - queue_of.keys()}):
        notes.append(f"Left out, for want of a route: {listed(unrouted, 12)}.")
    enough = any(queue.enough_history for queue in queues)
    return Plan(since, until, len(attempts), enough, history.pickup, history.handover, queues, slow, notes)


def _plan_queue(queue: Queue, workers: int, history: History, rules: Rules, replay: Replay) -> QueuePlan:
    by_kind: defaultdict[str, list[Flow]] = defaultdict(list)
    for flow, name in sorted(rules.queue_of.items()):
        if name == queue.name:
            by_kind[flow.kind].append(flow)
    kinds, actual, predicted = [], [], []
    for kind, flows in sorted(by_kind.items()):
        ran = list(chain.from_iterable(history.flows[flow] for flow in flows))
        waited = sorted([attempt.started - attempt.ready for attempt in ran])
        would_wait = sorted(chain.from_iterable(replay.waits[flow] for flow in flows))
        lasted = spread([attempt.ended - attempt.started for attempt in ran])
        kinds.append(KindPlan(kind, len(ran), lasted, spread(waited), spread(would_wait)))
        actual += waited
        predicted += would_wait

    target = queue.max_wait.total_seconds() if queue.max_wait else None
    enough = len(actual) >= FEWEST_ATTEMPTS
    meets = None if target is None else max(predicted) <= target
    budget = advice = None
    if target is not None and enough:
        attempts = [attempt for attempt in history.attempts if rules.queue_of.get(attempt.flow) == queue.name]
        budget = smallest_budget(queue, workers, attempts, rules, replay.ends)
        advice = _advise(queue, budget, max(attempt.pickup for attempt in attempts))
    return QueuePlan(
        name=queue.name,
        budget=queue.budget,
        workers=workers,
        threads=rules.threads[queue.name],
        max_wait=target,
        attempts=len(actual),
        enough_history=enough,
        actual_wait=spread(actual),
        predicted_wait=spread(predicted),
        meets_max_wait=meets,
        recommended_budget=budget,
        advice=advice,
        kinds=kinds,
    )


def _advise(queue: Queue, budget: int | None, slowest_pickup: float) -> str:
    target = f"its max_wait of {duration(queue.max_wait)}"
    if budget is None:
        limit = f"its fleet limit of {queue.fleet_limit}, " if queue.fleet_limit else ""
        limit += f"its tenant limit of {queue.tenant_limit}, " if queue.tenant_limit else ""
        return f"No budget lets {queue.name} meet {target}: {limit}a concurrency key or a rate limit binds."
    advice = f"{queue.name} meets {target} with a budget of {budget} or more. It has {queue.budget}."
    if slowest_pickup > (queue.max_wait.total_seconds() if queue.max_wait else inf):
        advice += (
            f" Reaching a free thread has taken up to {duration(slowest_pickup)}, which no budget shortens."
        )
    return advice


def _notes_on_current_state(facts: Mapping[str, QueueFacts], changes: Changes) -> Iterator[str]:
    """Yield notes on what the replay does not see: a present backlog, or an overridden budget."""
    for name, queue in facts.items():
        if queue.jobs["ready"] > queue.threads:
            ready = counted(queue.jobs["ready"], "ready job")
            yield f"{name} has {ready} now. Only attempts that have ended are replayed, so it may need more."
        if changes.registry and queue.settings.override and name not in changes.budgets:
            yield f"{name} is replayed with the app's budget, but is overridden to {queue.settings.override}."
