"""The workers, and what they have published: queues, routes and schedules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from math import inf
from typing import Literal, cast

from mainline_jobs.model import Timings
from mainline_jobs.store.catalog import kind_names
from mainline_jobs.store.database import Database
from mainline_jobs.store.reading import limits
from mainline_jobs.store.reading.limits import RateUse, SharedLimit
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
    kinds: Collection[str]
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
    tenant_limit: int | None = None
    fair: bool = True
    own_limits: Mapping[str, int] = field(default_factory=dict)  # By tenant.

    def limit_of(self, tenant: str | None) -> int | None:
        return self.own_limits.get(tenant, self.tenant_limit) if tenant else None


@dataclass(frozen=True)
class RouteRow:
    kind: str
    queue: str | None
    paused: bool = False
    rates: Sequence[RateUse] = ()  # Several, while deploys disagree.
    rated_by_tenant: bool = False
    limit: SharedLimit | None = None
    renaming: bool = False  # No job starts under this name, since workers are moving jobs to it or from it.

    @property
    def room(self) -> float:
        """About how many of its jobs its limits would let start now."""
        shared = [self.limit.room_for(None)] if self.limit else []
        return min([inf, *shared, *(use.room for use in self.rates)])


@dataclass(frozen=True)
class TroubleRow:
    """A group's own error. It may be one that never entered, and so has no `GroupRow`."""

    queue: str
    group: str
    claiming: bool  # Whether it can still claim, and lacks only the connection that listens.
    error: str
    host: str
    pid: int


def now(database: Database) -> datetime:
    [(moment,)] = database.query("SELECT statement_timestamp()")
    return cast(datetime, moment)


def workers(database: Database) -> list[GroupRow]:
    sql = """
        SELECT id, queue_name, host, pid, budget, metrics_address, NULL,
            started_at, date_part('epoch', now() - heartbeat_at), stuck, stopping,
            CASE
                WHEN heartbeat_at < now() - coalesce(silent_after, %(silent)s) THEN 'gone'
                WHEN sessions IS NOT NULL AND NOT EXISTS (SELECT FROM dramatiq.sessions_of(w)) THEN 'gone'
                WHEN heartbeat_at < now() - coalesce(stale_after, %(stale)s) THEN 'silent'
                ELSE 'live'
            END,
            max_budget
        FROM dramatiq.worker AS w ORDER BY queue_name, host, pid
    """
    groups = read(database, GroupRow, sql, stale=Timings.stale, silent=Timings.silent)
    routes = declared_routes(database)
    return [replace(group, kinds=routes[group.id].keys()) for group in groups if group.id in routes]


def settings(database: Database) -> list[Settings]:
    sql = """
        SELECT name, declared.budget, fleet_limit, date_part('epoch', max_wait), override.budget,
            since IS NOT NULL, tenant_limit, fair IS NOT FALSE, coalesce(own.limits, '{}')
        FROM dramatiq.declared_queue AS declared
        FULL JOIN dramatiq.budget_override AS override (name, budget) USING (name)
        FULL JOIN (SELECT name, since FROM dramatiq.pause WHERE scope = 'queue') AS paused USING (name)
        LEFT JOIN (
            SELECT queue_name, json_object_agg(tenant, most) FROM dramatiq.tenant_limit GROUP BY queue_name
        ) AS own (name, limits) USING (name)
    """
    return read(database, Settings, sql)


def routes(database: Database) -> list[RouteRow]:
    """Every kind that is routed, is paused or is being renamed."""
    sql = """
        SELECT kind, queue_name, since IS NOT NULL,
            kind IN (SELECT kind FROM dramatiq.rate_rule WHERE per_tenant),
            renaming IS NOT NULL
        FROM dramatiq.route
        FULL JOIN (SELECT name, since FROM dramatiq.pause WHERE scope = 'kind') AS paused (kind) USING (kind)
        FULL JOIN (
            SELECT name COLLATE "default", true FROM dramatiq.kind_name
            WHERE NOT may_start AND (name = kind OR next_page IS NOT NULL)
        ) AS moving (kind, renaming) USING (kind)
        ORDER BY kind
    """
    rates = limits.kind_rates(database)
    shared = {kind: limit for limit in limits.shared_limits(database) for kind in limit.kinds}
    return [
        RouteRow(kind, queue, paused, rates[kind], by_tenant, shared.get(kind), renaming)
        for kind, queue, paused, by_tenant, renaming in read(database, lambda *row: row, sql)
    ]


def paused_tenants(database: Database) -> list[str]:
    """The latest to be paused first."""
    return read(database, str, "SELECT name FROM dramatiq.pause WHERE scope = 'tenant' ORDER BY since DESC")


def is_paused(database: Database, tenant: str | None) -> bool:
    sql = "SELECT EXISTS (SELECT FROM dramatiq.pause WHERE scope = 'tenant' AND name = %(tenant)s)"
    return tenant is not None and read_one(database, bool, sql, tenant=tenant)


def troubles(database: Database) -> list[TroubleRow]:
    sql = """
        SELECT one.*, host, pid
        FROM dramatiq.trouble,
            json_to_recordset(groups) AS one (queue text, "group" text, claiming boolean, error text)
        WHERE good_until > now() ORDER BY queue, host, pid
    """
    return read(database, TroubleRow, sql)


def declared_routes(database: Database) -> dict[str, dict[str, str]]:
    """Each group's routes, for all the kinds that it knows. Groups of one deploy share one dict."""
    declared: dict[str, dict[str, str]] = dict(
        database.query(
            """
            SELECT digest, (
                SELECT coalesce(json_object_agg(key, value -> 'queue_name'), '{}')
                FROM jsonb_each(body -> 'routes')
            )
            FROM dramatiq.declaration
            """
        )
    )
    renamed = kind_names(database)
    declared = {digest: under_every_name(routes, renamed) for digest, routes in declared.items()}
    rows = database.query(
        "SELECT id, declaration, CASE WHEN digest IS NULL THEN routes ELSE '{}' END "
        "FROM dramatiq.worker LEFT JOIN dramatiq.declaration ON digest = declaration"
    )
    return {group: declared.get(digest) or own for group, digest, own in rows}


def under_every_name(routes: dict[str, str], renamed: Sequence[Sequence[str]]) -> dict[str, str]:
    """Add to `routes` every other name of each renamed kind, with the same queue."""
    return {
        name: routes[known] for names in renamed for known in names if known in routes for name in names
    } | routes


def secrets(database: Database) -> dict[str, list[str]]:
    """The rules for masking each kind that has any."""
    return dict(database.query("SELECT kind, rules FROM dramatiq.secret"))


def working_since(database: Database, earliest: datetime) -> datetime:
    """Return when the first of the workers that have run since `earliest` started, or `earliest` if later."""
    sql = """
        SELECT greatest(%(earliest)s, least(
            (SELECT min(started_at) FROM dramatiq.worker WHERE heartbeat_at > %(earliest)s),
            (
                -- A group whose first record in the period is an ending was there before it.
                SELECT min(CASE WHEN began THEN happened_at ELSE %(earliest)s END) FROM (
                    SELECT DISTINCT ON (name) began, happened_at FROM dramatiq.circumstance
                    WHERE sort = 'group' AND noted_at > %(earliest)s AND happened_at > %(earliest)s
                    ORDER BY name, noted_at, began
                ) AS first
            )
        ))
    """
    return read_one(database, lambda moment: cast(datetime, moment), sql, earliest=earliest)
