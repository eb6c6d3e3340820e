"""Splitting one wait into its causes. Each moment goes to the first cause that held then."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from mainline_jobs.insight.blame.spans import Span, crowded, length, share_out, union, within, without
from mainline_jobs.store.reading.waits import Circumstance, RunRow, Wait

# Seconds between one job's end and the next one's start, in which a worker fetches it. Where jobs are short,
# most of a wait is made of these gaps. They go to what held just before, if nothing else explains them.
HANDOVER = 0.1
_LEAST_SHARE = 0.005  # For a tenant to be named.
_PLACES = 5  # Rounding makes equal shares equal, so that their order is the same each time.


@dataclass(frozen=True)
class Cause:
    reason: str
    share: float  # Of the wait.
    kind: str | None = None  # Whose jobs held the threads, or filled the fleet limit.
    tenants: Mapping[str, float] = field(default_factory=dict)  # Their parts of `share`, the largest first.


@dataclass(frozen=True)
class Evidence:
    wait: Wait
    circumstances: Sequence[Circumstance]
    runs: Sequence[RunRow]
    recorded_since: float = -inf  # Nothing is known of the circumstances before this,
    read_since: float = -inf  # or of the runs before this.

    def of(self, sort: str, name: str | None) -> list[Circumstance]:
        return [one for one in self.circumstances if one.sort == sort and one.name == name]


def split(evidence: Evidence) -> list[Cause]:
    """The largest share first."""
    wait = evidence.wait
    left = [(wait.since, wait.until)]
    taken: defaultdict[str, list[Span]] = defaultdict(list)

    def take(reason: str, spans: Sequence[Span]) -> None:
        nonlocal left
        taken[reason] += within(left, spans)
        left = without(left, spans)

    take("not_recorded", union([(-inf, evidence.recorded_since)]))
    for scope, name in (("queue", wait.queue), ("kind", wait.kind), ("tenant", wait.tenant)):
        take(f"{scope}_paused", _during(evidence.of(f"{scope}_paused", name)))
    groups = [one for one in evidence.circumstances if one.sort == "group" and one.queue == wait.queue]
    take("no_worker", without(left, _during(groups)))
    deploys = {one.name for one in evidence.circumstances if one.sort == "deploy" and wait.kind in one.kinds}
    groups = [group for group in groups if wait.kind in group.kinds or group.deploy in deploys]
    take("unknown_kind", without(left, _during(groups)))
    take("not_read", union([(-inf, evidence.read_since)]))

    # A job's own limits come before the threads: a free thread would not have started it.
    limits = _own_limits(evidence)
    holders: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    crowds = ("fleet_limit", _fleet_binds), ("threads", _threads_full), ("fleet_limit", _fleet_full)
    for slack in (0.0, HANDOVER):
        for reason, spans in limits.items():
            take(reason, union((since, until + slack) for since, until in spans))
        for reason, find in crowds:
            if left:
                full, runs = find(evidence, groups, slack)
                if explained := within(left, full):
                    holdings = [((run.kind, run.tenant), run.started, run.ended + slack) for run in runs]
                    holders[reason].update(share_out(explained, holdings))
                    left = without(left, full)
    taken["unknown"] = left

    causes = [Cause(reason, round(length(spans) / wait.seconds, _PLACES)) for reason, spans in taken.items()]
    causes += [cause for reason, held in holders.items() for cause in _by_kind(reason, held, wait.seconds)]
    return sorted((one for one in causes if one.share), key=lambda one: (-one.share, one.kind or ""))


def _during(circumstances: Sequence[Circumstance]) -> list[Span]:
    return union((one.since, one.until) for one in circumstances)


def _reached(limits: Sequence[Circumstance], runs: Sequence[RunRow], slack: float = 0.0) -> list[Span]:
    """The moments at which any of these limits was in force and used up.

    A run counts towards a rate for the rate's period, and towards any other limit until it ends.
    """
    alike = defaultdict(list)
    for limit in limits:
        alike[limit.amount, limit.period].append(limit)
    reached: list[Span] = []
    for (amount, period), same in alike.items():
        uses = [(run.started, run.started + period if period else run.ended + slack) for run in runs]
        reached += within(crowded(uses, amount), _during(same))
    return union(reached)


def _own_limits(evidence: Evidence) -> dict[str, list[Span]]:
    wait = evidence.wait
    of_kind = [run for run in evidence.runs if run.kind == wait.kind]
    of_tenant = [run for run in evidence.runs if run.tenant == wait.tenant] if wait.tenant else []
    of_both = [run for run in of_tenant if run.kind == wait.kind]
    return {
        "key": union((run.started, run.ended) for run in of_kind if run.has_key),
        "rate_limit": _reached(evidence.of("rate_limit", wait.kind), of_kind),
        "tenant_rate_limit": _reached(evidence.of("tenant_rate_limit", wait.kind), of_both),
        "tenant_limit": _reached(evidence.of("tenant_limit", wait.queue), of_tenant),
    }


def _fleet_full(
    evidence: Evidence, groups: Sequence[Circumstance], slack: float
) -> tuple[list[Span], Sequence[RunRow]]:
    """When the fleet limit was reached. The jobs of a stopping or dead worker count towards it too."""
    full = _reached(evidence.of("fleet_limit", evidence.wait.queue), evidence.runs, slack)
    return full, evidence.runs if full else []


def _fleet_binds(
    evidence: Evidence, groups: Sequence[Circumstance], slack: float
) -> tuple[list[Span], Sequence[RunRow]]:
    """The same, only while the groups had more threads than it allows."""
    full: list[Span] = []
    for limit in evidence.of("fleet_limit", evidence.wait.queue):
        threads = [(one.since, one.until) for one in groups for _ in range(min(one.amount, limit.amount + 1))]
        full += within(_reached([limit], evidence.runs, slack), crowded(threads, limit.amount + 1))
    return union(full), evidence.runs if full else []


def _threads_full(
    evidence: Evidence, groups: Sequence[Circumstance], slack: float
) -> tuple[list[Span], Sequence[RunRow]]:
    """When no group had a free thread, and the runs on those groups' threads."""
    runs, stints = defaultdict(list), defaultdict(list)
    for run in evidence.runs:
        runs[run.worker].append(run)
    for group in groups:
        stints[group.name].append(group)
    free: list[Span] = []
    holding: list[RunRow] = []
    for name, own in stints.items():
        serving = _during(own)
        free += without(serving, _reached(own, runs[name], slack))
        # What a stopping or dead worker still has is in nobody's way.
        last = serving[-1][1] - slack
        holding += [run if run.ended <= last else run._replace(ended=last) for run in runs[name]]
    return without(_during(groups), union(free)), holding


def _by_kind(reason: str, held: Counter[tuple[str, str | None]], whole: float) -> list[Cause]:
    shares: defaultdict[str, float] = defaultdict(float)
    tenants: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (kind, tenant), seconds in sorted(held.items(), key=lambda one: (-round(one[1], 3), one[0][1] or "")):
        shares[kind] += seconds / whole
        if tenant is not None and seconds / whole >= _LEAST_SHARE:
            tenants[kind][tenant] = round(seconds / whole, _PLACES)
    return [Cause(reason, round(share, _PLACES), kind, tenants[kind]) for kind, share in shares.items()]
