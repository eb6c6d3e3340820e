"""Declared and stored schedules, as an operator sees them. Never their arguments, which may be secret."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

# A live worker sends a tick within a heartbeat, or a few seconds when thousands are due at once.
OVERDUE = timedelta(minutes=1)


@dataclass(frozen=True)
class ScheduleRow:
    name: str  # A declared schedule's is its kind.
    stored: bool
    kind: str
    queue: str | None  # None if no worker routes its kind.
    tenant: str | None
    cron: str | None
    timezone: str
    every: float | None
    catch_up: str
    overlap: bool
    next_tick: datetime
    last_tick: datetime | None
    last_job: str | None
    last_state: str | None
    paused: list[str]  # Which of its queue, kind and tenant are.
    error: str | None


@dataclass(frozen=True)
class Stalled:
    """The schedules of one kind whose ticks are not being sent."""

    kind: str
    queue: str | None
    schedules: int
    example: str
    error: str | None


def read_schedules(
    database: Database,
    limit: int,
    *,
    kind: str | None = None,
    tenant: str | None = None,
    search: str | None = None,
    failing: bool = False,
    offset: int = 0,
) -> list[ScheduleRow]:
    """The declared ones, and then the stored ones, by name. `search` is any part of a name."""
    chosen = """
        (%(kind)s::text IS NULL OR kind = ANY ((SELECT dramatiq.names_of(%(kind)s))::text[]))
        AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
        AND (%(search)s::text IS NULL OR strpos(lower(name), lower(%(search)s COLLATE "C")) > 0)
        AND (error IS NOT NULL OR NOT %(failing)s)
    """
    sql = f"""
        SELECT name, stored, kind, queue, tenant, spec ->> 'cron', spec ->> 'timezone',
            (spec ->> 'every')::float8, spec ->> 'catch_up', overlap, next_tick, last_tick, last_job::text,
            (SELECT state FROM dramatiq.job WHERE id = last_job),
            ARRAY(
                SELECT scope FROM dramatiq.pause AS paused
                WHERE (scope, paused.name) IN (('queue', queue), ('kind', kind), ('tenant', tenant))
                ORDER BY scope
            ),
            error
        FROM (
            SELECT * FROM dramatiq.timetable WHERE {chosen} ORDER BY stored, name
            LIMIT %(limit)s OFFSET %(offset)s
        ) AS page
        ORDER BY stored, name
    """
    narrowed = {"kind": kind, "tenant": tenant, "search": search, "failing": failing}
    return read(database, ScheduleRow, sql, limit=limit, offset=offset, **narrowed)


def stalled(database: Database) -> list[Stalled]:
    """Those that fail, and stored ones that are overdue for want of a route."""
    sql = """
        SELECT kind, queue, count(*), (min(ARRAY[name, error]))[1], (min(ARRAY[name, error]))[2]
        FROM dramatiq.timetable
        WHERE error IS NOT NULL OR (next_tick < now() - %(overdue)s AND queue IS NULL)
        GROUP BY kind, queue, error IS NULL ORDER BY kind
    """
    return read(database, Stalled, sql, overdue=OVERDUE)
