"""Splitting one wait into its causes. We give each moment to the first cause in `split` that applied then.

A `Circumstance` is a period in which a pause, a limit, a group or a deploy existed. A `Use` is some use of
the threads: either one attempt, or one summary of many.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from mainline_jobs.insight.blame.spans import (
    Load,
    Span,
    crowded,
    length,
    share_out,
    union,
    widened,
    within,
    without,
)
from mainline_jobs.store.reading.evidence import Circumstance, Use
from mainline_jobs.store.reading.waits import Wait

# We allow a worker this many seconds to claim the next job after one ends. With short jobs, most of a wait is
# such gaps. If nothing else explains a gap, we give it to the cause just before it.
HANDOVER = 0.1
_NEARLY = 0.97  # A summary has averages, so this much of a limit counts as all of it.
_LEAST_SHARE = 0.005  # We name a tenant only if its share is at least this.
_PLACES = 5  # Rounding makes equal shares equal, so that their order is the same each time.

# When a limit on threads was reached, and the uses that filled it.
Saturation = tuple[list[Span], list[tuple[Use, Load]]]


@dataclass(frozen=True)
class Cause:
    """One reason for a wait. `status --help` describes the fields, which are public as JSON."""

    reason: str
    share: float  # Its share of the wait, from 0 to 1.
    kind: str | None = None  # Whose jobs held the threads, or filled the fleet limit.
    tenants: Mapping[str, float] = field(default_factory=dict)  # Their parts of `share`, the largest first.
    limit: str | None = None  # The name of the shared limit that it is about.


@dataclass(frozen=True)
class Evidence:
    """All that is on record about the time of one wait."""

    wait: Wait
    circumstances: Sequence[Circumstance]
    uses: Sequence[Use]
    width: int = 0  # The seconds in each summary that `uses` comes from, or 0 if they are single attempts.
    recorded_since: float = -inf  # Nothing is known of the circumstances before this.
    uses_known: Span = (-inf, inf)  # The period in which `uses` is complete.

    def of(self, sort: str, name: str | None) -> list[Circumstance]:
        return [one for one in self.circumstances if one.sort == sort and one.name == name]

    def holding(self, use: Use, slack: float, *, claimed: bool = False) -> Load:
        """Return the threads that a use held, with `slack` seconds added to each attempt.

        With `claimed`, the attempt of a dead worker lasts until its rescue, since limits count it until then.
        """
        if self.width:
            return use.since, use.until, use.threads + use.starts * slack / (use.until - use.since)
        return use.since, ((claimed and use.claimed_until) or use.until) + slack, 1

    def starting(self, use: Use, period: float) -> Load:
        """Return a use's starts, as a load that lasts for as long as they count towards a rate."""
        seconds = max(period, use.until - use.since) if self.width else period
        return use.since, use.since + seconds, use.starts * period / seconds

    def reached(self, limits: Sequence[Circumstance], loads: Iterable[Load]) -> list[Span]:
        """The moments at which any of these limits was in force and used up."""
        alike, loads = defaultdict(list), list(loads) if limits else []
        for limit in limits:
            alike[limit.amount * (_NEARLY if self.width else 1)].append(limit)
        return union(
            span for amount, same in alike.items() for span in within(crowded(loads, amount), _during(same))
        )


def split(evidence: Evidence) -> list[Cause]:
    """Return the causes of a wait, the largest share first."""
    wait = evidence.wait
    left = [(wait.since, wait.until)]
    taken: defaultdict[tuple[str, str | None], list[Span]] = defaultdict(list)
    holders: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)

    def take(reason: str, spans: Sequence[Span], limit: str | None = None) -> None:
        nonlocal left
        taken[reason, limit] += within(left, spans)
        left = without(left, spans)

    take("not_recorded", union([(-inf, evidence.recorded_since)]))
    for scope, name in (("queue", wait.queue), ("kind", wait.kind), ("tenant", wait.tenant)):
        take(f"{scope}_paused", _during(evidence.of(f"{scope}_paused", name)))
    shared = _shared_limits(evidence)
    for name, member in shared.items():
        take("limit_paused", within(member, _during(evidence.of("limit_paused", name))), name)
    groups = [one for one in evidence.circumstances if one.sort == "group" and one.queue == wait.queue]
    take("no_worker", without(left, _during(groups)))
    deploys = {one.name for one in evidence.circumstances if one.sort == "deploy" and wait.kind in one.kinds}
    groups = [group for group in groups if wait.kind in group.kinds or group.deploy in deploys]
    take("unknown_kind", without(left, _during(groups)))
    take("no_detail", without(left, union([evidence.uses_known])))

    # A job's own limits come before the threads: a free thread would not have started it.
    limits = _own_limits(evidence)
    thread_limits = ("fleet_limit", _fleet_binds), ("threads", _threads_full), ("fleet_limit", _fleet_full)
    # We make up to three passes, each more lenient. The second adds the gaps between jobs. The third widens
    # each cause by one summary, since a summary in which a limit filled up or came free does not show it as
    # full.
    passes = [(0.0, 0), (HANDOVER, 0), *([(HANDOVER, evidence.width)] if evidence.width else [])]
    for slack, blur in passes:
        for reason, spans in limits.items():
            take(reason, widened(spans, blur, blur + slack))
        for reason, find in thread_limits:
            if not left:
                break
            full, filling = find(evidence, groups, slack)
            if blur:
                # We give the added time only to moments in which some job held a thread.
                full = within(
                    widened(full, blur, blur), union(load[:2] for _, load in filling if load[2] > 0)
                )
            if explained := within(left, full):
                holdings = [((use.kind, use.tenant), load) for use, load in filling]
                holders[reason].update(share_out(explained, holdings))
                left = without(left, full)
    # We do not know how much of a named limit was in use, since its other kinds may be in any queue. So it
    # gets whatever time is still unexplained.
    for name, member in shared.items():
        take("shared_limit", member, name)
    if evidence.width and wait.key_hash is not None:
        # Summaries do not record keys. But if its own kind was running, its key is the only cause that is
        # left.
        take("key", union((use.since, use.until) for use in evidence.uses if use.kind == wait.kind))
    take("no_detail" if evidence.width else "unknown", left)

    causes = [
        Cause(reason, round(length(spans) / wait.seconds, _PLACES), limit=limit)
        for (reason, limit), spans in taken.items()
    ]
    causes += [cause for reason, held in holders.items() for cause in _by_kind(reason, held, wait.seconds)]
    return sorted((one for one in causes if one.share), key=lambda one: (-one.share, one.kind or ""))


def _during(circumstances: Sequence[Circumstance]) -> list[Span]:
    return union((one.since, one.until) for one in circumstances)


def _shared_limits(evidence: Evidence) -> dict[str, list[Span]]:
    """When the job's kind was under each named limit."""
    rules = [one for one in evidence.circumstances if one.sort in ("shared_rate", "shared_concurrency")]
    rules = [rule for rule in rules if evidence.wait.kind in rule.kinds]
    return {rule.name: _during([one for one in rules if one.name == rule.name]) for rule in rules}


def _rate_reached(evidence: Evidence, rates: Sequence[Circumstance], uses: Sequence[Use]) -> list[Span]:
    # A job needs room for its whole cost. We do not know that cost, so we use the least among the other jobs.
    cost = 1 if evidence.width else int(min((use.starts for use in uses), default=1))
    rates = [replace(rate, amount=max(rate.amount - cost + 1, 1)) for rate in rates]
    return union(
        span
        for period in {rate.period for rate in rates}
        for span in evidence.reached(
            [rate for rate in rates if rate.period == period],
            (evidence.starting(use, period) for use in uses),
        )
    )


def _own_limits(evidence: Evidence) -> dict[str, list[Span]]:
    """Return when the job's key, each of its rate limits and its tenant's limit held it back."""
    wait = evidence.wait
    of_kind = [use for use in evidence.uses if use.kind == wait.kind]
    of_tenant = [use for use in evidence.uses if use.tenant == wait.tenant] if wait.tenant else []
    of_both = [use for use in of_tenant if use.kind == wait.kind]
    # A summary's average falls short of a limit by the gaps between jobs.
    gaps = HANDOVER / 10 if evidence.width else 0.0
    held = [evidence.holding(use, gaps, claimed=True) for use in of_tenant]
    own = [one for one in evidence.of("own_tenant_limit", wait.tenant) if one.queue == wait.queue]
    at_queues_limit = without(evidence.reached(evidence.of("tenant_limit", wait.queue), held), _during(own))
    return {
        "key": union(evidence.holding(use, 0, claimed=True)[:2] for use in of_kind if use.has_key),
        "rate_limit": _rate_reached(evidence, evidence.of("rate_limit", wait.kind), of_kind),
        "tenant_rate_limit": _rate_reached(evidence, evidence.of("tenant_rate_limit", wait.kind), of_both),
        "tenant_limit": union([*at_queues_limit, *evidence.reached(own, held)]),
    }


def _fleet_full(evidence: Evidence, groups: Sequence[Circumstance], slack: float) -> Saturation:
    """When the fleet limit was reached. The jobs of a stopping or dead worker count towards it too."""
    if not (limits := evidence.of("fleet_limit", evidence.wait.queue)):
        return [], []
    filling = [(use, evidence.holding(use, slack, claimed=True)) for use in evidence.uses]
    return evidence.reached(limits, (load for _, load in filling)), filling


def _fleet_binds(evidence: Evidence, groups: Sequence[Circumstance], slack: float) -> Saturation:
    """Like `_fleet_full`, but only while the groups had more threads than the fleet limit allows."""
    full, filling = _fleet_full(evidence, groups, slack)
    threads = [(group.since, group.until, group.amount) for group in groups]
    binding = union(
        span
        for limit in evidence.of("fleet_limit", evidence.wait.queue)
        for span in within(crowded(threads, limit.amount + 1), _during([limit]))
    )
    return within(full, binding), filling


def _threads_full(evidence: Evidence, groups: Sequence[Circumstance], slack: float) -> Saturation:
    """When no group had a free thread, and what was on those groups' threads."""
    if evidence.width:
        # Summaries do not record the group, so we compare all threads in use with the total of all budgets.
        filling = [(use, evidence.holding(use, slack)) for use in evidence.uses]
        threads = [(group.since, group.until, -group.amount * _NEARLY) for group in groups]
        return within(crowded([*threads, *(load for _, load in filling)], 0), _during(groups)), filling
    uses, periods = defaultdict(list), defaultdict(list)
    for use in evidence.uses:
        uses[use.worker].append(use)
    for group in groups:
        periods[group.name].append(group)
    free: list[Span] = []
    filling = []
    for name, own in periods.items():
        serving, loads = _during(own), [evidence.holding(use, slack) for use in uses[name]]
        free += without(serving, evidence.reached(own, loads))
        # A stopping or dead worker's jobs hold no thread that this job could have had, so we cut them off
        # there.
        last = serving[-1][1]
        filling += [
            (use, (a, min(b, last), size)) for use, (a, b, size) in zip(uses[name], loads, strict=True)
        ]
    return without(_during(groups), union(free)), filling


def _by_kind(reason: str, held: Counter[tuple[str, str | None]], whole: float) -> list[Cause]:
    shares: defaultdict[str, float] = defaultdict(float)
    tenants: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (kind, tenant), seconds in sorted(held.items(), key=lambda one: (-round(one[1], 3), one[0][1] or "")):
        shares[kind] += seconds / whole
        if tenant is not None and seconds / whole >= _LEAST_SHARE:
            tenants[kind][tenant] = round(seconds / whole, _PLACES)
    return [Cause(reason, round(share, _PLACES), kind, tenants[kind]) for kind, share in shares.items()]
