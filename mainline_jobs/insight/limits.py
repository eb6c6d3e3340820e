"""Which limit keeps a ready job waiting, and for how much longer. It makes no queries."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from shlex import quote

from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.insight.shared_limits import use_text
from mainline_jobs.insight.text import counted, duration, listed
from mainline_jobs.store.reading.backlog import Running
from mainline_jobs.store.reading.limits import RateUse, SharedLimit


@dataclass(frozen=True)
class Limit:
    """One limit that holds a job back, in the fields of a `Why`."""

    reason: str
    text: str
    fix: str | None = None
    starts_in: float | None = None


@dataclass(frozen=True)
class TenantTurn:
    """A job's place among its own tenant's jobs, and that tenant's use of its rate limits."""

    tenant: str
    ahead: int = 0  # How many jobs are ahead of it in its lane.
    rates: Sequence[RateUse] = ()


def binding_limit(
    queue: QueueFacts, kind: str, ahead: Mapping[str, int], turn: TenantTurn | None, cost: int | None = None
) -> Limit:
    """Return the limit that holds a job back longest. `ahead` counts the jobs before it, by kind.

    A limit that is reached already comes before one that the jobs ahead will reach. The estimate of the start
    is the latest among all of the limits.
    """
    threads = _threads(queue, ahead)
    limits = [_rate(kind, "", use, ahead.get(kind, 0), cost) for use in queue.route(kind).rates]
    if shared := queue.route(kind).limit:
        limits.append(_shared(kind, shared, ahead, cost))
    if turn:
        limits += [_rate(kind, turn.tenant, use, turn.ahead, cost) for use in turn.rates]
        limits.append(_tenant_limit(queue, kind, turn))
    found = sorted(filter(None, limits), key=lambda one: (not one[1], -(one[0].starts_in or 0)))
    if not found:
        return threads
    # If every thread is busy, we blame the threads and not a limit that has not been reached yet.
    limit, reached = found[0]
    full = len(queue.on_threads) >= min(queue.threads, queue.settings.fleet_limit or queue.threads)
    if full and not reached:
        limit = threads
    elif full and threads.fix:  # Raising only the limit would start nothing.
        fix = " ".join(filter(None, (limit.fix, f"It needs a thread too. {threads.fix}")))
        limit = replace(limit, text=f"{limit.text}; also, {threads.text}", fix=fix)
    waits = [one.starts_in for one, _ in found]
    if limit is threads or threads.starts_in is not None:
        waits.append(threads.starts_in)
    known = [wait for wait in waits if wait is not None]
    return Limit(limit.reason, limit.text, limit.fix, max(known) if len(known) == len(waits) else None)


def tenants_named(counts: Mapping[str, int], total: int | None = None) -> str:
    """'tenant a', or 'tenants a (3), b (2), c (1) and 4 more'. `counts` has the most first."""
    total = total or len(counts)
    if total == 1:
        return f"tenant {next(iter(counts))}"
    names = [f"{tenant} ({count:,})" for tenant, count in list(counts.items())[:3]]
    return "tenants " + listed(names + [f"{total - len(names):,} more"] * (total > len(names)), 4)


def _rate(kind: str, tenant: str, use: RateUse, ahead: int, cost: int | None) -> tuple[Limit, bool] | None:
    """Return the limit and whether it is reached already, or None if it will not hold this job back."""
    room = use.room_for(cost)
    beyond = ahead - room
    if beyond < 0:
        return None
    text = f"{kind} is limited to {counted(use.count, 'start')} in {duration(use.period)}"
    wait: float | None = (use.frees_in if use.used else use.period) + beyond // use.count * use.period
    if max(use.usual_cost, cost or 1) > 1 or use.wanted > 1:
        text = f"{kind} has used {use.used:,} of the {use.count:,} that it may in {duration(use.period)}"
        wait = None  # We cannot estimate it, since it depends on each job's cost.
    if tenant:
        fix = f"Raise the tenant_rate_limit of {kind}."
        return Limit("tenant_rate_limit", f"{text} for tenant {tenant}", fix, wait), not room
    return Limit("rate_limit", text, f"Raise the rate_limit of {kind}.", wait), not room


def _shared(
    kind: str, limit: SharedLimit, ahead: Mapping[str, int], cost: int | None
) -> tuple[Limit, bool] | None:
    """The same for a named limit. We give no estimate, since the start depends on other queues' jobs."""
    room = 0 if kind in limit.line else limit.room_for(cost)
    if sum(ahead.get(one, 0) for one in limit.kinds) < room:
        return None
    text = use_text(limit)
    if cost and cost > 1 and limit.rates:
        text += f", and this job costs {cost:,}"
    if before := list(dict.fromkeys(takewhile(lambda one: one != kind, limit.line))):
        text += f"; {listed(before)} {'has its turn' if len(before) == 1 else 'have their turns'} first"
    return Limit("shared_limit", text, f"Raise the limit {limit.name} in registry.add_limit."), not room


def _tenant_limit(queue: QueueFacts, kind: str, turn: TenantTurn) -> tuple[Limit, bool] | None:
    limit = queue.settings.limit_of(turn.tenant)
    running = [job for job in queue.running if job.tenant == turn.tenant]
    if limit is None or len(running) + turn.ahead < limit:
        return None
    reached = len(running) >= limit
    text = f"tenant {turn.tenant} {'is at' if reached else 'will reach'} its limit of {limit} in {queue.name}"
    if running:
        text += f", with {counted(len(running), 'job')} running"
    starts_in = _estimate(queue, running, limit, {kind: turn.ahead} if turn.ahead else {})
    command = f"`mainline-jobs tenant-limit {quote(queue.name)} {quote(turn.tenant)} JOBS`"
    own = turn.tenant in queue.settings.own_limits
    fix = (
        f"The limit is its own: run {command}."
        if own
        else f"Raise the queue's tenant_limit, or run {command}."
    )
    return Limit("tenant_limit", text, fix, starts_in), reached


def _threads(queue: QueueFacts, ahead: Mapping[str, int]) -> Limit:
    """Describe the queue's budget or its fleet limit, whichever is the tighter."""
    name, fleet_limit = queue.name, queue.settings.fleet_limit
    threads, in_use = queue.threads, len(queue.on_threads)
    by_fleet = fleet_limit is not None and (fleet_limit <= threads or len(queue.running) >= fleet_limit)
    if by_fleet and fleet_limit is not None:
        threads, in_use = fleet_limit, min(len(queue.running), fleet_limit)

    # Jobs that their own kind's limits hold back are not in this job's way.
    ahead = {kind: int(min(count, queue.route(kind).room)) for kind, count in ahead.items()}
    # With short jobs we seldom see every thread busy. So we count the free threads as taken by the jobs
    # ahead.
    if in_use + sum(ahead.values()) < threads:
        return Limit("ready", f"{name} has a free thread")

    starts_in = _estimate(queue, queue.on_threads, threads, ahead)
    holders = _holders(queue.running if by_fleet else queue.on_threads)
    if by_fleet:
        text = f"{name} is at its fleet limit of {threads}" + (f", held by {holders}" if holders else "")
        return Limit("fleet_limit", text, "Raise the queue's fleet_limit.", starts_in)
    if not in_use:
        text = f"the {counted(threads, 'thread')} of {name} will go to the jobs ahead"
    elif in_use > threads:
        text = f"{name} is over its budget of {threads}, with {in_use} threads held by {holders}"
    elif threads == 1:
        text = f"the only thread of {name} is held by {holders}"
    else:
        share = f"all {threads}" if in_use == threads else f"{in_use} of the {threads}"
        text = f"{share} threads of {name} {'is' if in_use == 1 else 'are'} held by {holders}"
    if stuck := sum(group.stuck for group in queue.serving):
        text += f", {stuck} of them stuck past the time limit"
    if queue.settings.override is not None:
        text += f" (its budget is overridden to {queue.settings.override})"
    fix = f"Start another worker, or run `mainline-jobs budget {name} THREADS`."
    return Limit("budget_full", text, fix, None if stuck else starts_in)


def _holders(jobs: Sequence[Running]) -> str:
    kinds = Counter(job.kind for job in jobs).most_common()
    text = listed([kind if len(kinds) == 1 else f"{kind} ({count})" for kind, count in kinds])
    tenants = Counter(job.tenant for job in jobs if job.tenant)
    if not tenants:
        return text
    some = "" if tenants.total() == len(jobs) else f"{tenants.total()} of them "
    return f"{text}, {some}for {tenants_named(dict(tenants.most_common()))}"


def _estimate(
    queue: QueueFacts, running: Sequence[Running], places: int, ahead: Mapping[str, int]
) -> float | None:
    """Return the seconds until the job behind those `ahead` gets one of `places` threads.

    Return None unless we know the mean duration of every kind that is running or ahead.
    """
    takes = queue.durations
    if not {*ahead, *(job.kind for job in running)} <= takes.keys():
        return None
    # A job that is overdue is expected to go on for as long again as it has overrun.
    busy = [abs(takes[job.kind] - job.elapsed) for job in running[:places]]
    free_in = sorted([0.0] * (places - len(busy)) + busy)
    count = sum(ahead.values())
    mean = sum(takes[kind] * jobs for kind, jobs in ahead.items()) / max(count, 1)
    rounds, place = divmod(count, places)
    # Take the sooner of two estimates, since one long job does not delay the jobs that other threads can
    # take.
    return min(free_in[place] + rounds * mean, free_in[0] + count * mean)
