"""Putting a wait's causes into words, to follow "it waited 10 s while"."""

from collections import defaultdict
from collections.abc import Sequence

from mainline_jobs.insight.blame.causes import Cause
from mainline_jobs.insight.text import listed
from mainline_jobs.store.reading.waits import Wait

NOT_KNOWN = {
    "not_recorded": "causes were not being recorded",
    "no_detail": "too little detail is on record to tell the cause",
    "unknown": "nothing on record held it back",
}
_CLAUSES = NOT_KNOWN | {
    "queue_paused": "the queue was paused",
    "kind_paused": "{kind} was paused",
    "tenant_paused": "tenant {tenant} was paused",
    "limit_paused": "the limit {limit} was paused",
    "no_worker": "no worker served the queue",
    "unknown_kind": "no worker knew {kind}",
    "key": "another job had the same concurrency key",
    "rate_limit": "{kind} was at its rate limit",
    "tenant_rate_limit": "tenant {tenant} was at its rate limit for {kind}",
    "tenant_limit": "tenant {tenant} was at its tenant limit",
    "shared_limit": "threads were free, but {kind} was under the shared limit {limit}",
    # Only these two reasons have causes that name a kind. `_holders` finishes their clauses.
    "fleet_limit": "the fleet limit was filled by",
    "threads": "its threads were held by",
}
_WORTH_SAYING = 0.02  # We leave out a reason with a smaller share than this.
_MOST_KINDS, _MOST_TENANTS = 3, 2


def by_reason(causes: Sequence[Cause]) -> list[list[Cause]]:
    """Group the causes by reason, the largest total share first."""
    alike = defaultdict(list)
    for cause in causes:
        alike[cause.reason, cause.limit].append(cause)
    return sorted(alike.values(), key=lambda same: -sum(cause.share for cause in same))


def describe(wait: Wait, causes: Sequence[Cause]) -> str:
    """Return a clause for each reason, with its share of the wait, the largest first."""
    clauses: list[str] = []
    for same in by_reason(causes):
        if (share := sum(cause.share for cause in same)) >= _WORTH_SAYING or not clauses:
            detail = _holders(same, _WORTH_SAYING / 2) if same[0].kind else f"({_percent(share)})"
            clause = _CLAUSES[same[0].reason].format(kind=wait.kind, tenant=wait.tenant, limit=same[0].limit)
            clauses.append(f"{clause} {detail}")
    *first, last = clauses
    # A clause may have commas of its own.
    between = "; " if len(first) > 1 else ", "
    return between.join([*first, f"and {last}"]) if first else last


def _holders(causes: Sequence[Cause], least: float) -> str:
    """List the kinds whose jobs held the threads, leaving out shares that are below `least`."""
    named = [_holder(cause) for cause in causes[:_MOST_KINDS] if cause is causes[0] or cause.share >= least]
    others = causes[len(named) :]
    if others and (share := sum(cause.share for cause in others)) >= least:
        named.append(
            _holder(others[0]) if len(others) == 1 else f"{len(others):,} other kinds ({_percent(share)})"
        )
    return listed(named, len(named))


def _holder(cause: Cause) -> str:
    """Name one kind, with its share of the wait and its main tenants."""
    whole = _percent(cause.share)
    tenants = [(name, _percent(share)) for name, share in cause.tenants.items() if share >= cause.share / 10]
    if tenants and tenants[0][1] == whole:
        return f"{cause.kind} for tenant {tenants[0][0]} ({whole})"
    parts = ", ".join(f"{name} {percent}" for name, percent in tenants[:_MOST_TENANTS])
    return f"{cause.kind} ({whole}{': tenant ' if parts else ''}{parts})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share > 0.005 else "under 1%"
