"""The database's copy of the registry and the schedules."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from mainline_jobs.model import NewJob
from mainline_jobs.routing import Queue
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.sending import as_json


class PublishedRoute(NamedTuple):
    kind: str
    queue: str
    priority: int
    rate_count: int | None
    rate_period: timedelta | None
    tenant_rate_count: int | None = None
    tenant_rate_period: timedelta | None = None


def publish(
    connection: Connection, queues: Iterable[Queue], routes: Iterable[PublishedRoute], *, overwrite: bool
) -> None:
    """Store the registry. A worker that is only reconnecting does not `overwrite` a newer deploy's."""
    connection.query(
        """
        SELECT pg_advisory_xact_lock(hashtext('dramatiq.registry'), 0);
        INSERT INTO dramatiq.declared_queue
        SELECT * FROM json_populate_recordset(NULL::dramatiq.declared_queue, %(queues)s)
        ON CONFLICT (name) DO UPDATE
        SET budget = excluded.budget, fleet_limit = excluded.fleet_limit, max_wait = excluded.max_wait,
            tenant_limit = excluded.tenant_limit, fair = excluded.fair
        WHERE %(overwrite)s;
        INSERT INTO dramatiq.route
        SELECT * FROM json_populate_recordset(NULL::dramatiq.route, %(routes)s)
        ON CONFLICT (kind) DO UPDATE
        SET queue_name = excluded.queue_name, priority = excluded.priority,
            rate_count = excluded.rate_count, rate_period = excluded.rate_period,
            tenant_rate_count = excluded.tenant_rate_count, tenant_rate_period = excluded.tenant_rate_period
        WHERE %(overwrite)s;
        INSERT INTO dramatiq.rate_rule
        SELECT kind, rule.* FROM json_populate_recordset(NULL::dramatiq.route, %(routes)s), LATERAL (
            VALUES (false, rate_count, rate_period), (true, tenant_rate_count, tenant_rate_period)
        ) AS rule (per_tenant, count, period)
        WHERE count IS NOT NULL
        ON CONFLICT DO NOTHING
        """,
        {
            "queues": _json([vars(queue) for queue in queues]),
            "routes": _json([route._asdict() | {"queue_name": route.queue} for route in routes]),
            "overwrite": overwrite,
        },
    )


def _json(rows: object) -> str:
    return json.dumps(rows, default=lambda period: f"{period.total_seconds():f} seconds")


def route_strays(connection: Connection, batch: int = 2000) -> bool:
    """Send a batch of stock producers' jobs to their kind's route. Returns whether there may be more."""
    return bool(connection.query("SELECT dramatiq.route_strays(%s)", [batch], timeout=30)[0][0] == batch)


def strays(connection: Connection) -> dict[str, int]:
    """How many jobs of each kind are in an undeclared queue with no route."""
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


def publish_schedules(
    connection: Connection,
    queue: str,
    schedules: Mapping[str, tuple[Mapping[str, object], datetime]],
    *,
    overwrite: bool,
) -> None:
    """Store a queue's schedules, each a spec and its first tick. An unchanged one keeps its next tick.

    A worker that is only reconnecting does not `overwrite`, and adds a missing schedule only if the queue
    has just been without workers, when it may have been tidied away. Otherwise a deploy removed it.
    """
    rows = [
        {"kind": kind, "queue_name": queue, "spec": spec, "next_tick": first.isoformat()}
        for kind, (spec, first) in sorted(schedules.items())
    ]
    connection.query(
        """
        INSERT INTO dramatiq.schedule AS old
        SELECT * FROM json_populate_recordset(NULL::dramatiq.schedule, %(rows)s)
        WHERE %(overwrite)s OR NOT EXISTS (
            SELECT FROM dramatiq.worker WHERE queue_name = %(queue)s AND started_at < now() - interval '10 s'
        )
        ON CONFLICT (kind) DO UPDATE
        SET queue_name = excluded.queue_name,
            spec = excluded.spec,
            next_tick = CASE
                WHEN old.spec - 'catch_up' = excluded.spec - 'catch_up' THEN old.next_tick
                ELSE excluded.next_tick
            END
        WHERE %(overwrite)s;
        DELETE FROM dramatiq.schedule
        WHERE %(overwrite)s AND queue_name = %(queue)s AND kind <> ALL (%(kinds)s)
        """,
        {"rows": json.dumps(rows), "queue": queue, "kinds": list(schedules), "overwrite": overwrite},
    )


def tick(
    connection: Connection,
    kind: str,
    spec: Mapping[str, object],
    seen: datetime,
    following: datetime,
    jobs: Sequence[NewJob],
) -> str:
    """Move a schedule from `seen` to `following` and send its jobs: 'sent', 'skipped' or 'taken'."""
    arguments = (kind, json.dumps(spec), seen, following, json.dumps(as_json(jobs)))
    return str(connection.query("SELECT dramatiq.tick(%s, %s, %s, %s, %s)", arguments)[0][0])
