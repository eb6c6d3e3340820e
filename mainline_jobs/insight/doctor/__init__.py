"""The checks of `doctor`, which look for what stops or slows jobs. They change nothing."""

import re
from dataclasses import dataclass

from mainline_jobs.errors import DatabaseError, DatabaseUnavailable, SchemaError
from mainline_jobs.insight.doctor import arguments, fleet, jobs, server
from mainline_jobs.insight.doctor.finding import Finding
from mainline_jobs.insight.doctor.server import Limits
from mainline_jobs.insight.queues import gather
from mainline_jobs.names import Kinds
from mainline_jobs.routing import Registry
from mainline_jobs.store import Database, catalog
from mainline_jobs.store.reading import doctor, invariants, schedules, waiting_messages
from mainline_jobs.store.reading.fleet import GroupRow, under_every_name

__all__ = ["CHECKS", "Diagnosis", "Finding", "Limits", "examine"]

CHECKS = {
    "database": "The database answers, and is not a standby",
    "schema": "The schema is this release's",
    "workers": "Every queue has a worker",
    "claiming": "No worker reports an error of its own",
    "schedules": "Every schedule can tick",
    "stranded": "No job is stranded by a removed queue or kind",
    "stuck": "Every waiting job has something that will wake it",
    # This says nothing of kinds that have no actor anywhere. `stranded` and `schedules` report those.
    "arguments": "The app's actors accept the arguments of their waiting jobs and stored schedules",
    "routing": "The workers agree on routing",
    "connections": "There are connections to spare",
    "listen": "Notifications arrive",
    "transactions": "No old transaction holds back vacuum",
    "bloat": "The tables are not bloated",
}

_Serving = tuple[GroupRow, doctor.GroupSetup]


@dataclass(frozen=True)
class Diagnosis:
    ok: bool  # There may still be warnings.
    checks: dict[str, str]  # Each is ok, warning or error, or skipped if the database or schema is unusable.
    findings: list[Finding]


def examine(
    database: Database,
    registry: Registry | None = None,
    limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    kinds: Kinds | None = None,
) -> Diagnosis:
    """Run every check.

    With the app's `registry`, we also check its routes, and its queues that no worker has declared. With its
    `kinds`, we compare waiting jobs and stored schedules with its actors.
    """
    found: dict[str, list[Finding]] = {}
    try:
        found["database"] = list(server.writable(database))
        if not found["database"]:
            _examine(database, registry, kinds, limits, found)
    except (DatabaseError, DatabaseUnavailable) as error:
        problem = str(error)[0].upper() + str(error)[1:]
        fix = "Check that PostgreSQL is running, and that DATABASE_URL is right and its role has access."
        if re.search(r"too many (clients|connections)|connection slots", problem):
            fix = "Close idle sessions, or raise the limit on connections."
        found["database"] = [Finding("database", "error", problem, fix)]
    findings = [finding for check in CHECKS for finding in found.get(check, ())]
    checks = {
        check: _check_result(found.get(check))
        for check in CHECKS
        if check != "arguments" or kinds is not None
    }
    return Diagnosis("error" not in checks.values(), checks, findings)


def _examine(
    database: Database,
    registry: Registry | None,
    kinds: Kinds | None,
    limits: Limits,
    found: dict[str, list[Finding]],
) -> None:
    """Add findings to `found` as we go, so that the caller keeps them if the database fails midway."""
    groups: list[_Serving] = []
    unserved: set[str] = set()
    found["schema"] = list(server.schema_version(database))
    if not found["schema"]:
        try:
            groups, unserved = _examine_fleet(database, registry, found)
            if kinds is not None:
                found["arguments"] = _examine_arguments(database, kinds, groups)
        except SchemaError as error:
            fix = "Restore it from a backup. `migrate` does not rebuild a version that it has applied."
            problem = f"Part of the schema has been removed or changed: {str(error).partition('. Run')[0]}."
            found["schema"] = [Finding("schema", "error", problem, fix)]

    behind_pooler = {group.queue for group, setup in groups if setup.pooled}
    pooled = {group.queue: group.queue in behind_pooler for group, _ in groups}
    processes = len({(group.host, group.pid) for group, _ in groups})
    found["connections"] = list(server.connections(database, processes, bool(unserved), limits))
    found["listen"] = list(server.notifications(database, pooled, limits))
    found["transactions"] = list(server.transactions(database, limits))
    found["bloat"] = list(server.bloat(database, limits))


def _examine_fleet(
    database: Database, registry: Registry | None, found: dict[str, list[Finding]]
) -> tuple[list[_Serving], set[str]]:
    """Returns the groups that are serving, and the declared queues that have none."""
    queues = gather(database, count=False).values()
    setups, waiting = doctor.groups(database), doctor.waiting(database)
    groups = [(group, setups[group.id]) for q in queues for group in q.serving if group.id in setups]
    known = {q.name: {kind for group in q.serving for kind in group.kinds} for q in queues if q.serving}
    declared = {queue.name for queue in queues if queue.settings.budget}
    routes = {kind: route.queue for queue in queues for kind, route in queue.routes.items()}
    routes_of = [(f"worker {group.host}:{group.pid}", setup.routes) for group, setup in groups]
    if registry:
        declared = set(registry.queues)
        in_app = {kind: route.queue for kind, route in (*registry.routes.items(), *registry.renamed.items())}
        in_app = under_every_name(in_app, catalog.kind_names(database))
        routes_of.append(("the app", in_app))
        routes = dict(in_app)

    troubles = [trouble for queue in queues for trouble in queue.troubles]
    unserved = declared - known.keys()
    found["claiming"] = list(fleet.troubles(troubles))
    found["schedules"] = list(fleet.schedules(schedules.stalled(database)))
    found["workers"] = list(
        fleet.workers(unserved - {trouble.queue for trouble in troubles}, declared, waiting)
    )
    found["stranded"] = list(fleet.stranded(waiting, declared, routes, known) if declared else ())
    found["stuck"] = list(jobs.stuck(invariants.stuck(database)))
    reused = catalog.reused_names(database, registry) if registry else ()
    found["routing"] = [Finding("routing", "error", problem, catalog.REUSE_FIX) for problem in reused]
    found["routing"] += fleet.routing(routes_of)
    return groups, unserved


def _examine_arguments(database: Database, kinds: Kinds, groups: list[_Serving]) -> list[Finding]:
    kinds.learn(catalog.kind_names(database))
    served = {kind for group, _ in groups for kind in group.kinds}
    return [
        *arguments.check_messages("job", waiting_messages.of_jobs(database), kinds, served),
        *arguments.check_messages("schedule", waiting_messages.of_schedules(database), kinds, served),
    ]


def _check_result(findings: list[Finding] | None) -> str:
    if findings is None:
        return "skipped"
    severities = {finding.severity for finding in findings}
    return next((worst for worst in ("error", "warning") if worst in severities), "ok")
