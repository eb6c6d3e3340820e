"""The recorded history, in the shape that a replay needs. Times are seconds since the epoch."""

from datetime import timedelta
from typing import NamedTuple

from mainline_jobs.store.database import Database

_TIMEOUT = 120.0


class Recorded(NamedTuple):
    """One worker's attempts at one kind, as columns, which are several times quicker to fetch than rows."""

    queue: str
    kind: str
    worker: str | None
    jobs: list[int]  # A hash of each job's id, which is cheaper to fetch and to hold.
    ready: list[float]
    started: list[float]
    ended: list[float]
    priorities: list[int]
    keys: list[str | None]
    tenants: list[str]  # "" for none.
    has_costs: bool = False
    has_merges: bool = False  # Whether any of the jobs is a batch or was debounced.


class Dependant(NamedTuple):
    """A job that was sent to run after other jobs. The ids are hashed as in `Recorded.jobs`."""

    job: int
    parents: list[int]
    due: float  # When it would have been ready if it had no parents.


def attempts(database: Database, within: timedelta | None, most: int) -> list[Recorded]:
    """Read the latest `most` attempts that have ended, going back no further than `within`."""
    rows = database.query(
        """
        SET LOCAL jit = off;
        SET LOCAL work_mem = '64MB';
        WITH edge AS (
            SELECT coalesce(
                greatest(
                    now() - %(within)s::interval,
                    (SELECT ended_at FROM dramatiq.history ORDER BY ended_at DESC OFFSET %(most)s LIMIT 1)
                ),
                '-infinity'
            ) AS moment
        ), ended AS (
            SELECT message_id, queue_name, kind, worker,
                greatest(run_at, sent_at, ready_again_at) AS ready_at, started_at,
                mtime AS ended_at, priority, concurrency_key, tenant, cost,
                num_nonnulls(items, due_by) > 0 AS merged
            FROM dramatiq.queue WHERE state = 'done'
            UNION ALL
            SELECT message_id, a.queue_name, a.kind, a.worker, a.ready_at, a.started_at, a.ended_at,
                job.priority, job.concurrency_key, job.tenant, job.cost,
                num_nonnulls(job.items, job.due_by) > 0
            FROM dramatiq.attempt AS a JOIN dramatiq.queue AS job USING (message_id)
        )
        SELECT queue_name, kind, worker,
            array_agg(uuid_hash_extended(message_id, 0)),
            array_agg(date_part('epoch', least(ready_at, started_at))),
            array_agg(date_part('epoch', started_at)),
            array_agg(date_part('epoch', greatest(ended_at, started_at))),
            array_agg(priority),
            array_agg(concurrency_key),
            array_agg(coalesce(tenant, '')),
            coalesce(max(cost) > 1, false),
            bool_or(merged)
        FROM ended
        -- Jobs that dramatiq-pg's own workers ran have no start time.
        WHERE ended_at > (SELECT moment FROM edge) AND started_at IS NOT NULL
        GROUP BY queue_name, kind, worker
        """,
        {"within": within, "most": most},
        _TIMEOUT,
    )
    return [Recorded(*row) for row in rows]


def children(database: Database) -> list[Dependant]:
    """Read the jobs that were sent to run after others."""
    rows = database.query(
        """
        SELECT uuid_hash_extended(child, 0), array_agg(uuid_hash_extended(parent, 0)),
            date_part('epoch', min(greatest(sent_at, coalesce(scheduled_at, run_at))))
        FROM dramatiq.dependency JOIN dramatiq.queue ON message_id = child
        WHERE status = 'met'
        GROUP BY child
        """,
        timeout=_TIMEOUT,
    )
    return [Dependant(*row) for row in rows]
