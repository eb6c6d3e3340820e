"""The pauses, budgets and tenant limits that operators have set, and the kinds that each affects."""

from datetime import datetime
from typing import NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read


class PauseRow(NamedTuple):
    scope: str
    name: str
    since: datetime
    until: datetime | None


def pauses(database: Database) -> list[PauseRow]:
    return read(database, PauseRow, "SELECT scope, name, since, until FROM dramatiq.pause")


def find_pause(database: Database, scope: str, name: str) -> PauseRow | None:
    """Return the pause that is in force on one queue, kind, tenant or named limit, if there is one."""
    sql = "SELECT scope, name, since, until FROM dramatiq.pause WHERE scope = %(scope)s AND name = %(name)s"
    return next(iter(read(database, PauseRow, sql, scope=scope, name=name)), None)


def overrides(database: Database) -> dict[str, int]:
    return dict(database.query("SELECT queue_name, budget FROM dramatiq.budget_override"))


def own_limits(database: Database, tenant: str) -> dict[str, int]:
    """A tenant's own limits, by queue."""
    sql = "SELECT queue_name, most FROM dramatiq.tenant_limit WHERE tenant = %s ORDER BY queue_name"
    return dict(database.query(sql, [tenant]))


def kinds_under(database: Database) -> dict[tuple[str, str], list[str]]:
    """The kinds of each queue and of each named limit, by scope and name."""
    sql = """
        SELECT 'queue', queue_name, array_agg(kind ORDER BY kind) FROM dramatiq.route GROUP BY queue_name
        UNION ALL
        SELECT 'limit', limit_name, array_agg(DISTINCT kind) FROM dramatiq.rate_rule
        WHERE limit_name <> '' GROUP BY limit_name
    """
    return {(scope, name): kinds for scope, name, kinds in database.query(sql)}


def schedules_by_kind(database: Database) -> dict[str, int]:
    return dict(database.query("SELECT kind, count(*) FROM dramatiq.timetable GROUP BY kind"))
