"""What an operator is told after a pause or its end, and after a change to a tenant's limit."""

from mainline_jobs.insight.text import counted, moment, printable
from mainline_jobs.store import Database, control
from mainline_jobs.store.reading import limits


def pause_set(
    database: Database, queue: str | None, kind: str | None, tenant: str | None, limit: str | None = None
) -> str:
    given = {"queue": queue, "kind": kind, "tenant": tenant, "limit": limit}
    ends = [end.until for end in limits.pause_ends(database) if given[end.scope] == end.name]
    paused = f"Paused {_named(queue, kind, tenant, limit)}" + (f" until {moment(ends[0])}" if ends else "")
    # Tenants are not declared, so a misspelt one cannot be refused.
    if tenant is not None and not control.has_jobs(database, tenant):
        return f"{paused}, but no job has that tenant now."
    return f"{paused}. Its running jobs will finish."


def pause_ended(queue: str | None, kind: str | None, tenant: str | None, limit: str | None = None) -> str:
    return f"Resumed {_named(queue, kind, tenant, limit)}."


def tenant_limit_set(database: Database, queue: str, tenant: str, most: int | None) -> str:
    if most is None:
        return printable(f"Tenant {tenant} has no limit of its own in {queue} any more.")
    text = printable(f"Tenant {tenant} may run {counted(most, 'job')} at once in {queue}")
    return f"{text}." if control.has_jobs(database, tenant) else f"{text}, but no job has that tenant now."


def _named(queue: str | None, kind: str | None, tenant: str | None, limit: str | None) -> str:
    return printable(queue or kind or (f"the limit {limit}" if limit else f"tenant {tenant}"))
