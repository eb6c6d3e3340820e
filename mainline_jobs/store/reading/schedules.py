"""Reading schedules for operators. Their arguments are never read, since they may be secret."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.names import loose_pattern
from mainline_jobs.store.reading.rows import read, read_one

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
    paused: list[str]  # Which are paused, of the schedule itself, its queue, its kind and its tenant.
    error: str | None
    paused_at: datetime | None  # When the schedule itself was paused.
    # The latest tick that is known to have run. In a pause, `last_tick` may be a later one that only waits.
    ran_tick: datetime | None
    ran_job: str | None
    ran_state: str | None  # None once that job has been removed.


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
    name: str | None = None,
    search: str | None = None,
    failing: bool = False,
    paused: bool = False,
    offset: int = 0,
) -> list[ScheduleRow]:
    """The declared ones, and then the stored ones, by name. `search` is any part of a name, in any case.

    `name` and `paused` choose among the stored ones, since a declared one has no pause of its own.
    """
    chosen = """
        (%(kind)s::text IS NULL OR kind = ANY ((SELECT dramatiq.names_of(%(kind)s))::text[]))
        AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
        AND (%(name)s::text IS NULL OR stored AND name = %(name)s)
        AND (%(search)s::text IS NULL OR name ~ %(search)s)
        AND (error IS NOT NULL OR NOT %(failing)s) AND (paused_at IS NOT NULL OR NOT %(paused)s)
    """
    sql = f"""
        SELECT name, stored, kind, queue, tenant, spec ->> 'cron', spec ->> 'timezone',
            (spec ->> 'every')::float8, spec ->> 'catch_up', overlap, next_tick, last_tick, last_job::text,
            (SELECT state FROM dramatiq.job WHERE id = last_job),
            CASE WHEN paused_at IS NOT NULL THEN '{{schedule}}'::text[] END || ARRAY(
                SELECT scope FROM dramatiq.pause AS paused
                WHERE (scope, paused.name) IN (('queue', queue), ('kind', kind), ('tenant', tenant))
                ORDER BY scope
            ),
            error, paused_at, CASE WHEN last_ran THEN last_tick ELSE ran_tick END, ran::text,
            (SELECT state FROM dramatiq.job WHERE id = ran)
        FROM (
            SELECT * FROM dramatiq.timetable WHERE {chosen} ORDER BY stored, name
            LIMIT %(limit)s OFFSET %(offset)s
        ) AS page, dramatiq.tick_has_run(last_job) AS last_ran,
            dramatiq.stands_for(CASE WHEN last_ran THEN last_job ELSE ran_job END) AS ran
        ORDER BY stored, name
    """
    narrowed = {"kind": kind, "tenant": tenant, "name": name, "failing": failing, "paused": paused}
    pattern = None if search is None else loose_pattern(search)
    return read(database, ScheduleRow, sql, limit=limit, offset=offset, search=pattern, **narrowed)


def count_paused(database: Database) -> int:
    """The stored schedules that are paused themselves."""
    return read_one(database, int, "SELECT count(paused_at) FROM dramatiq.stored_schedule")


def stalled(database: Database) -> list[Stalled]:
    """Return the schedules that fail, and the stored ones that are overdue because they have no route."""
    sql = """
        SELECT kind, queue, count(*), (min(ARRAY[name, error]))[1], (min(ARRAY[name, error]))[2]
        FROM dramatiq.timetable
        WHERE error IS NOT NULL OR (next_tick < now() - %(overdue)s AND queue IS NULL AND paused_at IS NULL)
        GROUP BY kind, queue, error IS NULL ORDER BY kind
    """
    return read(database, Stalled, sql, overdue=OVERDUE)
