"""Looking for what stops or slows jobs. Nothing is changed, and every finding comes with its fix."""

from dataclasses import dataclass

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, SchemaError
from mainline_jobs.insight.doctor import fleet, server
from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.doctor.server import Limits
from mainline_jobs.insight.queues import QueueFacts, gather
from mainline_jobs.routing import Registry
from mainline_jobs.store import Database
from mainline_jobs.store.reading import doctor

__all__ = ["CHECKS", "Finding", "Limits", "Report", "examine"]

CHECKS = {
    "database": "The database answers, and is not a standby",
    "schema": "The schema is this release's",
    "workers": "Every queue has a worker",
    "stranded": "No job is stranded by a removed queue or kind",
    "routing": "The workers agree on routing",
    "connections": "There are connections to spare",
    "listen": "Notifications arrive",
    "transactions": "No old transaction holds back vacuum",
    "bloat": "The tables are not bloated",
}


@dataclass(frozen=True)
class Report:
    ok: bool  # There may still be warnings.
    checks: dict[str, str]  # ok, warning, error, or skipped for want of the database or the schema.
    findings: list[Finding]


def examine(database: Database, registry: Registry | None = None, limits: Limits = Limits()) -> Report:  # noqa: B008
    """With the app's `registry`, queues that no worker has declared count too, and so do its routes."""
    found: dict[str, list[Finding]] = {}
    try:
        found["database"] = list(server.writable(database))
        if not found["database"]:
            _examine(database, registry, limits, found)
    except (DatabaseError, DatabaseUnavailable) as error:
        problem = str(error)[0].upper() + str(error)[1:]
        fix = "Check that PostgreSQL is running, and that DATABASE_URL is right and its role has access."
        found["database"] = [Finding("database", "error", problem, fix)]
    findings = [finding for check in CHECKS for finding in found.get(check, ())]
    checks = {check: _verdict(found.get(check)) for check in CHECKS}
    return Report("error" not in checks.values(), checks, findings)


def _examine(
    database: Database, registry: Registry | None, limits: Limits, found: dict[str, list[Finding]]
) -> None:
    queues: list[QueueFacts] = []
    standings: dict[str, doctor.Standing] = {}
    declared: set[str] = set()
    found["schema"] = list(server.schema_version(database))
    try:
        if not found["schema"]:
            queues, standings = list(gather(database, None).values()), doctor.groups(database)
    except SchemaError as error:
        fix = "Restore it from a backup. `migrate` does not rebuild a version that it has applied."
        problem = f"Part of the schema has been removed or changed: {str(error).partition('. Run')[0]}."
        found["schema"] = [Finding("schema", "error", problem, fix)]
    groups = [(group, standings[group.id]) for q in queues for group in q.serving if group.id in standings]

    if not found["schema"]:
        published = {queue.name for queue in queues if queue.settings.budget}
        declared = set(registry.queues) if registry else published
        routes_of = [(f"worker {group.host}:{group.pid}", standing.routes) for group, standing in groups]
        if registry:
            routes_of.append(("the app", {kind: route.queue for kind, route in registry.routes.items()}))
        found["workers"] = list(fleet.workers(queues, declared))
        found["stranded"] = list(fleet.stranded(queues, declared) if declared else ())
        found["routing"] = list(fleet.routing(routes_of))

    served = {group.queue for group, _ in groups}
    pooled = dict.fromkeys(sorted(served), False) | {
        g.queue: True for g, standing in groups if standing.pooled
    }
    found["connections"] = list(server.connections(database, len(groups), len(declared - served), limits))
    found["listen"] = list(server.notifications(database, pooled, limits))
    found["transactions"] = list(server.transactions(database, limits))
    found["bloat"] = list(server.bloat(database, limits))


def _verdict(findings: list[Finding] | None) -> str:
    if findings is None:
        return "skipped"
    severities = {finding.severity for finding in findings}
    return next((worst for worst in ("error", "warning") if worst in severities), "ok")
