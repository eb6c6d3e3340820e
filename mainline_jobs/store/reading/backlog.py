"""Counting the jobs that are not done."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading import fleet
from mainline_jobs.store.reading.rows import read

_IN_QUEUE = "(%(queue)s IS NULL OR queue_name = %(queue)s)"


@dataclass(frozen=True)
class JobCount:
    """A count of one queue's jobs in one state. Ready and blocked jobs are also counted by kind."""

    queue: str
    state: str
    jobs: int
    kind: str = ""
    hold: str | None = None
    age: float = 0.0  # Seconds since the first of them became ready. Negative if it is not due yet.
    ready_at: datetime | None = None  # When the first of them became ready.
    paused: int = 0  # The ready jobs whose tenants are paused.
    # Two of those tenants, or the only one twice.
    paused_tenants: Sequence[str] = field(default=(), hash=False)


@dataclass(frozen=True)
class Running:
    queue: str
    worker: str
    kind: str
    elapsed: float
    ahead: bool = False  # Whether it was prefetched.
    tenant: str | None = None


def job_counts(database: Database, queue: str | None = None) -> list[JobCount]:
    """Count the waiting, dead and cancelled jobs of one queue, or of all."""
    # Unless a tenant is paused, the ready jobs can be counted from their index alone.
    names = fleet.paused_tenants(database)
    tenant = "tenant" if names else "NULL::text"
    paused = f"FILTER (WHERE {tenant} = ANY (%(paused)s::text[]))"
    parked = f"FILTER (WHERE hold = 'key' AND {tenant} = ANY (%(paused)s::text[]))"
    sql = f"""
        SELECT lane.queue_name, 'ready', jobs, lane.kind, NULL, least(
            first.ready_at,
            -- The index has run_at, but a job is not ready before its sending, or its last hand-back.
            (
                SELECT min(greatest(run_at, sent_at, ready_again_at)) FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = lane.queue_name AND kind = lane.kind
                    AND priority BETWEEN lane.best AND lane.worst AND run_at < first.ready_at
                    AND first.ready_at > lane.run_at
            ),
            now()
        ), paused, paused_tenants
        FROM (
            SELECT queue_name, kind, count(*) AS jobs, min(run_at) AS run_at, min(priority) AS best,
                max(priority) AS worst, count(*) {paused} AS paused,
                array_remove(ARRAY[min({tenant}) {paused}, max({tenant}) {paused}], NULL) AS paused_tenants
            FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL AND {_IN_QUEUE}
            GROUP BY queue_name, kind
        ) AS lane
        LEFT JOIN LATERAL (
            SELECT greatest(run_at, sent_at, ready_again_at) AS ready_at FROM dramatiq.queue
            WHERE state = 'queued' AND hold IS NULL AND queue_name = lane.queue_name AND kind = lane.kind
                AND run_at = lane.run_at
            ORDER BY priority LIMIT 1
        ) AS first ON true

        UNION ALL
        SELECT queue, state, count(*), kind, hold::text, min(ready_at), count(*) {parked},
            array_remove(ARRAY[min({tenant}) {parked}, max({tenant}) {parked}], NULL)
        FROM dramatiq.job
        WHERE hold IN ('parents', 'key', 'route') AND (%(queue)s IS NULL OR queue = %(queue)s)
        GROUP BY queue, state, kind, hold

        -- Jobs that wait for a time avoid the view, whose states are slow to work out, as there may be very
        -- many.
        UNION ALL
        SELECT queue_name, CASE WHEN due THEN 'ready' WHEN retrying THEN 'retrying' ELSE 'scheduled' END,
            sum(jobs)::bigint, CASE WHEN due THEN kind ELSE '' END, 'time', min(ready_at), 0, '{{}}'
        FROM (
            -- Grouping by a CASE here would prevent a parallel plan, since the planner expects many groups.
            SELECT queue_name, kind, run_at <= now() AS due,
                attempt > 1 AND (error_type IS NOT NULL OR started_at IS NULL) AS retrying,
                count(*) AS jobs, min(greatest(run_at, sent_at, ready_again_at)) AS ready_at
            FROM dramatiq.queue WHERE hold = 'time' AND {_IN_QUEUE} GROUP BY 1, 2, 3, 4
        ) AS timed
        GROUP BY 1, 2, 4

        UNION ALL
        SELECT queue_name, CASE WHEN cancelled THEN 'cancelled' ELSE 'dead' END, count(*), '', NULL, now(),
            0, '{{}}'
        FROM dramatiq.queue WHERE state = 'rejected' AND {_IN_QUEUE}
        GROUP BY queue_name, cancelled
    """
    sql = f"""
        SELECT queue, state, jobs, kind, hold, date_part('epoch', now() - ready_at), ready_at,
            paused, paused_tenants
        FROM ({sql}) AS job_count (queue, state, jobs, kind, hold, ready_at, paused, paused_tenants)
    """
    return read(database, JobCount, sql, queue=queue, paused=names)


def running(database: Database, queue: str | None = None) -> list[Running]:
    """Return the claimed jobs, in the order in which they got or will get a thread."""
    sql = f"""
        SELECT queue_name, worker, kind, coalesce(date_part('epoch', now() - started_at), 0), ahead, tenant
        FROM dramatiq.queue WHERE state = 'consumed' AND {_IN_QUEUE} ORDER BY started_at, ahead
    """
    return read(database, Running, sql, queue=queue)
