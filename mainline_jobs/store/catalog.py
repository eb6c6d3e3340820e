"""The database's copy of the registry, which sql/functions/catalog.sql derives from workers' declarations."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from mainline_jobs.kinds import Kind
from mainline_jobs.routing import Registry
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database

Spec = dict[str, Any]

# How long a declaration stays in force with no worker: from a booting worker, and from `migrate --app`.
_BOOT = timedelta(minutes=1)
_DEPLOY = timedelta(days=7)

REUSE_FIX = "Give the newer kind a name that has not been used."


class Declaration:
    """An app's queues, routes, limits and schedules as JSON. The same code always gives the same digest."""

    def __init__(self, registry: Registry, kinds: Mapping[str, Kind]) -> None:
        self.kinds_by_queue: defaultdict[str, list[str]] = defaultdict(list)
        routes = {}
        for name, route in registry.routes.items():
            routes[name] = {"kind": name, "queue_name": route.queue, "priority": 0}
            if kind := kinds.get(name):
                routes[name] |= _options(kind)
                self.kinds_by_queue[route.queue] += [name, *route.formerly]
        queues = {
            name: vars(queue) | {"queue_name": name, "place": None} for name, queue in registry.queues.items()
        }
        formerly = {route.kind: route.formerly for route in registry.renamed.values()}
        self.body = json.dumps(
            ({"formerly": formerly} if formerly else {}) | {"queues": queues, "routes": routes},
            sort_keys=True,
            ensure_ascii=False,
            default=lambda period: f"{period.total_seconds():f} seconds",
        )
        self.digest = hashlib.sha256(self.body.encode()).hexdigest()[:32]


class Declarations:
    """Caches an app's declaration, which is too slow to build again for each of hundreds of groups."""

    def __init__(self, registry: Registry, kinds: Mapping[str, Kind]) -> None:
        self._registry = registry
        self._kinds = kinds
        self._latest: tuple[tuple[int, ...], Declaration] | None = None

    def current(self) -> Declaration:
        if self._latest and self._latest[0] == self._size():
            return self._latest[1]
        return self.rebuild()

    def rebuild(self) -> Declaration:
        self._latest = latest = self._size(), Declaration(self._registry, self._kinds)
        return latest[1]

    def _size(self) -> tuple[int, ...]:
        # Dramatiq lets an app add an actor to a running worker. Nothing is ever removed, so the sizes show
        # any change.
        registry = self._registry
        return len(registry.queues), len(registry.routes), len(registry.limits), len(self._kinds)


def _options(kind: Kind) -> dict[str, object]:
    """Return a kind's options, keyed by their columns in `route` and `schedule`.

    "limit" is not a column: `reconcile_rules` reads it.
    """
    options: dict[str, object] = {"priority": kind.priority}
    if kind.rate_limit:
        options["rate_count"], options["rate_period"] = kind.rate_limit
    if kind.tenant_rate_limit:
        options["tenant_rate_count"], options["tenant_rate_period"] = kind.tenant_rate_limit
    if kind.batch:
        options["batch_size"], options["batch_wait"] = kind.batch
    if limit := kind.limit:
        rules = [(rule.most, timedelta(seconds=rule.seconds)) for rule in limit.rules]
        options["limit"] = {"name": limit.name, "rules": rules}
    if kind.schedule:
        options["spec"], options["overlap"] = kind.schedule.spec, kind.schedule.overlap
    return options


def announce(connection: Connection, declaration: Declaration, *, booting: bool) -> None:
    """Publish a deploy's queues and routes before its workers start.

    Unless it comes from a `booting` worker, it replaces earlier announcements.
    """
    arguments = (declaration.digest, declaration.body, _BOOT if booting else _DEPLOY, not booting)
    connection.query("SELECT dramatiq.announce(%s, %s, %s, %s)", arguments, timeout=30)


def declare(connection: Connection, declaration: Declaration, since: datetime) -> None:
    """Store a live worker's declaration. It is deleted once all of its workers have stopped or died."""
    connection.query(
        "INSERT INTO dramatiq.declaration VALUES (%s, %s, %s) ON CONFLICT DO NOTHING",
        (declaration.digest, declaration.body, since),
    )


def reconcile(connection: Connection, firsts: Iterable[tuple[Spec, datetime]] = ()) -> list[Spec]:
    """Bring the catalog into line with the live declarations.

    Returns the specs of new schedules whose first ticks are not in `firsts`. Call again with those ticks.
    """
    given = json.dumps([{"spec": spec, "tick": tick.isoformat()} for spec, tick in firsts])
    return [spec for (spec,) in connection.query("SELECT dramatiq.reconcile(%s)", [given])]


def rename_some(connection: Connection) -> bool | None:
    """Give a batch of a renamed kind's rows its stored name.

    Returns whether there is more to do, or None if no kind has been renamed.
    """
    more: bool | None = connection.query("SELECT dramatiq.rename_some()", timeout=30)[0][0]
    return more


def kind_names(source: Connection | Database) -> list[list[str]]:
    """Return a list of all the names of each kind that has been renamed."""
    return [
        names for (names,) in source.query("SELECT array_agg(name) FROM dramatiq.kind_name GROUP BY kind")
    ]


def reused_names(source: Connection | Database, registry: Registry) -> list[str]:
    """Return an error message for each renamed kind whose names the app now gives to several kinds."""
    routes, found = registry.by_any_name, []
    for (names,) in source.query(
        "SELECT array_agg(name ORDER BY number) FROM dramatiq.kind_name "
        "GROUP BY kind HAVING NOT bool_or(merged) ORDER BY kind"
    ):
        kinds = {routes[name].kind: routes[name].place for name in names if name in routes}
        if len(kinds) > 1:
            routed = " and ".join(f"{kind!r} at {place}" for kind, place in kinds.items())
            found.append(
                f"{' and '.join(map(repr, names))} are names of one renamed kind, but the app routes "
                f"{routed}. One would get the other's callbacks, schedules and idempotency keys."
            )
    return found


def stored_kind(database: Database, name: str) -> str:
    """Return the name under which the database stores this kind, which differs after a rename."""
    return str(database.query("SELECT dramatiq.stored_kind(%s)", [name])[0][0])


def route_strays(connection: Connection, batch: int = 2000) -> bool:
    """Route a batch of the jobs that dramatiq-pg's producers sent. Returns whether there may be more."""
    return bool(connection.query("SELECT dramatiq.route_strays(%s)", [batch], timeout=30)[0][0] == batch)


def strays(connection: Connection) -> dict[str, int]:
    """Count, by kind, the jobs that wait in an undeclared queue because their kind has no route."""
    return dict(
        connection.query(
            """
            SELECT kind, count(*) FROM dramatiq.queue
            WHERE hold = 'route' AND kind NOT IN (SELECT kind FROM dramatiq.route)
                AND queue_name NOT IN (SELECT name FROM dramatiq.declared_queue)
            GROUP BY kind ORDER BY kind
            """,
            timeout=30,
        )
    )


def now(connection: Connection) -> datetime:
    moment: datetime = connection.query("SELECT clock_timestamp()")[0][0]
    return moment
