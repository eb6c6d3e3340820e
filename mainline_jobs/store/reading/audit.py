"""Reading the audit record."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

_COLUMNS = "who, via, action, queue, kind, tenant, audit.job::text, name, filter, value, jobs, erased"
_REACHED = """
    SELECT entry AS id, min(at) AS reached_at FROM dramatiq.audit_job
    WHERE job IN (%(job)s::uuid, (SELECT dramatiq.stands_for(%(job)s::uuid))) GROUP BY entry
"""


@dataclass(frozen=True)
class AuditRow:
    id: int
    at: datetime
    last_at: datetime  # Of its last batch, or of its last repeat.
    times: int
    who: str
    via: str
    action: str
    queue: str | None
    kind: str | None
    tenant: str | None
    job: str | None
    name: str | None
    filter: dict[str, Any] | None
    value: str | None
    jobs: int | None
    erased: bool


@dataclass(frozen=True)
class AuditFilter:
    who: str | None = None  # Matches any part of the operator's name.
    action: str | None = None
    tenant: str | None = None
    job: str | None = None
    before: int | None = None  # Only entries whose ids are below this.


def entries(database: Database, wanted: AuditFilter, limit: int) -> list[AuditRow]:
    """Return entries, the latest first. With `wanted.job`, `at` is when the action reached that job."""
    source, at = "dramatiq.audit", "at"
    if wanted.job is not None:
        source, at = f"({_REACHED}) AS link JOIN dramatiq.audit USING (id)", "reached_at"
    sql = f"""
        SELECT id, {at}, last_at, times, {_COLUMNS} FROM {source}
        WHERE (%(who)s IS NULL OR strpos(lower(who), lower(%(who)s)) > 0)
            AND (%(action)s IS NULL OR action = %(action)s)
            AND (%(tenant)s IS NULL OR tenant = %(tenant)s)
            AND (%(before)s IS NULL OR id < %(before)s)
        ORDER BY id DESC LIMIT %(limit)s
    """
    return read(database, AuditRow, sql, **vars(wanted), limit=limit)
