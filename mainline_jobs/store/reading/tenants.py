"""The ready jobs, by tenant. There may be a great many tenants, so only a few are ever named."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.jobs import JobRow
from mainline_jobs.store.reading.rows import read

_MOST_READ = 10_000  # Jobs, shared among the queues.
_MOST_NAMED = 10
_MOST_LANES = 300
_READY = "state = 'queued' AND hold IS NULL"
PAUSED = "SELECT name FROM dramatiq.pause WHERE scope = 'tenant'"
_PAUSED_KINDS = """
    SELECT name FROM dramatiq.pause WHERE scope = 'kind'
    UNION SELECT kind FROM dramatiq.rate_rule JOIN dramatiq.pause ON scope = 'limit' AND name = limit_name
"""


@dataclass(frozen=True)
class FirstJob:
    kind: str
    tenant: str
    age: float


@dataclass(frozen=True)
class Awaiting:
    """The tenants that have ready jobs in a queue, going by the jobs that have waited longest."""

    queue: str = ""
    jobs: int = 0  # How many jobs were read.
    cut: bool = False  # Whether there are more jobs than were read.
    tenants: int = 0
    most: Mapping[str, int] = field(default_factory=dict)  # The tenants with the most jobs, in that order.
    first: FirstJob | None = None  # The oldest job whose tenant and kind are not paused.


@dataclass(frozen=True)
class Competitor:
    """Lanes that compete with a given job for threads.

    Each of the `lanes` lanes has `jobs` ready jobs, of which `earlier` came due before that job.
    """

    kind: str
    priority: int
    tenant: str | None  # None if it stands for several tenants.
    lanes: int
    jobs: int
    earlier: int
    head: datetime


def awaiting(database: Database, queues: Collection[str]) -> list[Awaiting]:
    unpaused = f"tenant NOT IN ({PAUSED}) AND kind NOT IN ({_PAUSED_KINDS})"
    sql = f"""
        SELECT name, found.* FROM unnest(%(queues)s) AS name, LATERAL (
            WITH job AS MATERIALIZED (
                SELECT kind, tenant, greatest(run_at, sent_at, ready_again_at) AS ready_at
                FROM dramatiq.queue
                WHERE {_READY} AND tenant IS NOT NULL AND queue_name = name ORDER BY mtime LIMIT %(most)s
            ), counted AS (SELECT tenant, count(*) AS jobs FROM job GROUP BY tenant)
            SELECT sum(jobs)::integer, sum(jobs) = %(most)s, count(*), (
                SELECT json_object_agg(tenant, jobs)
                FROM (SELECT * FROM counted ORDER BY jobs DESC, tenant LIMIT {_MOST_NAMED}) AS most
            ), coalesce((
                SELECT json_build_array(kind, tenant, date_part('epoch', now() - ready_at)) FROM job
                WHERE {unpaused} ORDER BY ready_at LIMIT 1
            ), CASE WHEN sum(jobs) = %(most)s THEN (
                -- However many jobs a pause holds, they must not hide one that waits for another reason.
                SELECT json_build_array(
                    kind, tenant, date_part('epoch', now() - greatest(run_at, sent_at, ready_again_at))
                )
                FROM dramatiq.queue WHERE {_READY} AND tenant IS NOT NULL AND queue_name = name AND {unpaused}
                ORDER BY mtime LIMIT 1
            ) END)
            FROM counted HAVING count(*) > 0
        ) AS found
    """

    def make(
        queue: str,
        jobs: int,
        cut: bool,
        tenants: int,
        most: dict[str, int],
        first: tuple[str, str, float] | None,
    ) -> Awaiting:
        return Awaiting(queue, jobs, cut, tenants, most, FirstJob(*first) if first else None)

    return read(database, make, sql, queues=list(queues), most=max(_MOST_READ // len(queues), 1000))


def competitors(
    database: Database, job: JobRow, holding: Collection[str], full: Collection[str]
) -> list[Competitor]:
    """Count the ready jobs that could start before this one, including those in its own lane.

    Other tenants are left out if they are paused, over their rate or `full`. Only the job's own kind and
    priority are split by tenant. If there are very many tenants, only those `holding` threads are named.
    """
    # This is a separate query, because joining it to the next would keep that from running in parallel.
    sql = """
        SELECT start.kind FROM dramatiq.rate_start AS start JOIN dramatiq.rate_rule AS rule
            ON per_tenant AND rule.kind = split_part(start.kind, E'\\x1e', 1)
        WHERE expires_at > now() AND started_at > now() - period
        GROUP BY start.kind, rule.count, period HAVING sum(cost) >= rule.count
    """
    over_rate = read(database, str, sql)
    # The planner expects a lane for every tenant of every kind, too many to pass between parallel workers.
    sql = f"""
        SET LOCAL parallel_tuple_cost = 0;
        WITH lane AS (
            SELECT kind, priority,
                CASE WHEN kind = %(kind)s AND priority = %(priority)s THEN coalesce(tenant, '') END AS tenant,
                count(*) AS jobs, count(*) FILTER (WHERE run_at < %(run_at)s) AS earlier, min(run_at) AS head
            FROM dramatiq.queue
            WHERE {_READY} AND queue_name = %(queue)s AND priority <= %(priority)s AND (
                tenant IS NULL OR tenant = %(tenant)s
                OR tenant NOT IN ({PAUSED}) AND tenant <> ALL (%(full)s::text[])
                    AND (%(none_over)s OR kind || E'\\x1e' || tenant <> ALL (%(over_rate)s::text[]))
            )
            GROUP BY 1, 2, 3
        )
        SELECT kind, priority,
            CASE WHEN (SELECT count(*) FROM lane) <= {_MOST_LANES} OR tenant = ANY (%(named)s)
                THEN tenant END,
            count(*), jobs, earlier, min(head)
        FROM lane GROUP BY 1, 2, 3, jobs, earlier
    """
    named = [job.tenant or "", *holding]
    return read(
        database,
        Competitor,
        sql,
        **vars(job),
        named=named,
        full=list(full),
        over_rate=over_rate,
        none_over=not over_rate,
    )
