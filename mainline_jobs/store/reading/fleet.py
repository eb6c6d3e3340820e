"""The workers, and what they have published: queues, routes and schedules."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, cast

from mainline_jobs.model import Timings
from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one


@dataclass(frozen=True)
class GroupRow:
    """One queue's threads in one worker."""

    id: str
    queue: str
    host: str
    pid: int
    budget: int
    metrics_address: str | None
    kinds: list[str]
    started_at: datetime
    quiet: float  # Seconds since its heartbeat.
    stuck: int
    stopping: bool
    # A silent group has missed heartbeats but may be alive, as when a job holds the GIL. A row outlasts a
    # group that is gone, until another worker takes its jobs back.
    health: Literal["live", "silent", "gone"]
    max_budget: int | None = None  # The most that an override can give it, if it cannot add threads.


@dataclass(frozen=True)
class Settings:
    """A queue as declared, and as operators have changed it. One that is not declared has no budget."""

    name: str
    budget: int | None = None
    fleet_limit: int | None = None
    max_wait: float | None = None
    override: int | None = None
    paused: bool = False


@dataclass(frozen=True)
class RouteRow:
    kind: str
    queue: str | None
    paused: bool = False
    rate_count: int | None = None
    rate_period: float = 0.0
    rate_used: int = 0  # Starts within the last period.
    rate_frees_in: float = 0.0  # Until the first of them has left it.


@dataclass(frozen=True)
class ScheduleRow:
    kind: str
    queue: str
    cron: str | None
    timezone: str
    every: float | None
    catch_up: str
    next_tick: datetime
    last_tick: datetime | None
    last_job: str | None
    last_state: str | None


def now(database: Database) -> datetime:
    [(moment,)] = database.query("SELECT now()")
    return cast(datetime, moment)


def workers(database: Database) -> list[GroupRow]:
    sql = """
        SELECT id, queue_name, host, pid, budget, metrics_address, ARRAY(SELECT jsonb_object_keys(routes)),
            started_at, date_part('epoch', now() - heartbeat_at), stuck, stopping,
            CASE
                WHEN heartbeat_at < now() - %(silent)s THEN 'gone'
                WHEN sessions IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.sessions_of(w)) THEN 'gone'
                WHEN heartbeat_at < now() - %(stale)s THEN 'silent'
                ELSE 'live'
            END,
            max_budget
        FROM dramatiq.worker AS w ORDER BY queue_name, host, pid
    """
    return read(database, GroupRow, sql, stale=Timings.stale, silent=Timings.silent)


def settings(database: Database) -> list[Settings]:
    sql = """
        SELECT name, declared.budget, fleet_limit, date_part('epoch', max_wait), override.budget,
            since IS NOT NULL
        FROM dramatiq.declared_queue AS declared
        FULL JOIN dramatiq.budget_override AS override (name, budget) USING (name)
        FULL JOIN (SELECT name, since FROM dramatiq.paused WHERE scope = 'queue') AS paused USING (name)
    """
    return read(database, Settings, sql)


def routes(database: Database) -> list[RouteRow]:
    """Every kind that is routed or paused."""
    sql = """
        SELECT kind, queue_name, since IS NOT NULL, rate_count, coalesce(date_part('epoch', rate_period), 0),
            used, coalesce(date_part('epoch', first + rate_period - now()), 0)
        FROM dramatiq.route
        FULL JOIN (SELECT name, since FROM dramatiq.paused WHERE scope = 'kind') AS paused (kind) USING (kind)
        CROSS JOIN LATERAL (
            SELECT count(*), min(started_at) FROM dramatiq.rate_start AS start
            WHERE start.kind = route.kind AND started_at > now() - rate_period
        ) AS rate (used, first)
        ORDER BY kind
    """
    return read(database, RouteRow, sql)


def paused_tenants(database: Database) -> list[str]:
    """The latest to be paused first."""
    return read(database, str, "SELECT name FROM dramatiq.paused WHERE scope = 'tenant' ORDER BY since DESC")


def is_paused(database: Database, tenant: str | None) -> bool:
    sql = "SELECT EXISTS (SELECT FROM dramatiq.paused WHERE scope = 'tenant' AND name = %(tenant)s)"
    return tenant is not None and read_one(database, bool, sql, tenant=tenant)


def schedules(database: Database) -> list[ScheduleRow]:
    sql = """
        SELECT kind, queue_name, spec ->> 'cron', spec ->> 'timezone', (spec ->> 'every')::float8,
            spec ->> 'catch_up', next_tick, last_tick, last_job::text,
            (SELECT state FROM dramatiq.job WHERE id = last_job)
        FROM dramatiq.schedule ORDER BY kind
    """
    return read(database, ScheduleRow, sql)


def secrets(database: Database) -> dict[str, list[str]]:
    """The rules for masking each kind that has any."""
    return dict(database.query("SELECT kind, rules FROM dramatiq.secret"))
