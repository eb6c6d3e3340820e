"""What an operator is told after a pause or its end."""

from mainline_jobs.insight.text import printable
from mainline_jobs.store import Database, control


def pause_set(database: Database, queue: str | None, kind: str | None, tenant: str | None) -> str:
    # Tenants are not declared, so a misspelt one cannot be refused.
    if tenant is not None and not control.has_jobs(database, tenant):
        return f"Paused tenant {printable(tenant)}, but no job has that tenant now."
    return f"Paused {printable(queue or kind or f'tenant {tenant}')}. Its running jobs will finish."


def pause_ended(queue: str | None, kind: str | None, tenant: str | None) -> str:
    return f"Resumed {printable(queue or kind or f'tenant {tenant}')}."
