"""The longest waits: those that have ended, and those that go on. Times are in seconds since the epoch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading import history
from mainline_jobs.store.reading.backlog import JobCount
from mainline_jobs.store.reading.history import Coverage
from mainline_jobs.store.reading.rows import read

_MOST_TENANTS = 8  # Of one kind, among those whose waits have ended.
_MOST_LANES, _FEWEST_LANES = 4000, 20  # For all kinds together, and for each kind.
_MOST_OLD_JOBS = 500
_WAIT = "queue_name, kind, ready_at, ready_at + seconds, unchosen, tenant, key_hash"


@dataclass(frozen=True)
class Wait:
    """One job's time between being ready and starting."""

    queue: str
    kind: str
    since: float
    until: float
    unchosen: float  # The seconds of it in which no pause applied to the job.
    tenant: str | None = None
    key_hash: int | None = None  # Of its concurrency key.
    ongoing: bool = False

    @property
    def seconds(self) -> float:
        return self.until - self.since


def ended(
    database: Database, known: Coverage, since: float, until: float, width: int, queues: Collection[str]
) -> list[Wait]:
    """Of the waits that overlap a period, each kind's longest, and the worst of its worst-served tenants.

    Each is whole, even if it began before the period or ended after it.
    """
    sql = f"""
        -- Ranking every tenant is slow, so first rank a few buckets of tenants by their worst waits. Enough
        -- tenants have waited as long as the `cutoff`, so shorter waits need no ranking.
        , of_kind AS MATERIALIZED (
            SELECT queue_name, kind, max(longest) AS longest,
                coalesce((array_agg(worst ORDER BY worst DESC))[{_MOST_TENANTS}], '-infinity') AS cutoff
            FROM (
                SELECT queue_name, kind, max(unchosen) AS worst, max(seconds) AS longest
                FROM {history.LONG_WAITS} AS wait WHERE queue_name = ANY (%(queues)s)
                GROUP BY queue_name, kind, mod(hashtext(tenant), {_MOST_TENANTS})
            ) AS bucket
            GROUP BY queue_name, kind
        ), of_tenant AS MATERIALIZED (
            -- Arrays compare by their first item, so each `max` picks one whole wait.
            SELECT queue_name, kind, tenant,
                max(ARRAY[unchosen, seconds, ready_at, key_hash]) AS worst,
                max(ARRAY[seconds, unchosen, ready_at, key_hash]) AS longest
            FROM {history.LONG_WAITS} AS wait JOIN of_kind USING (queue_name, kind)
            WHERE unchosen >= cutoff OR seconds = longest GROUP BY 1, 2, 3
        )
        SELECT {_WAIT} FROM (
            SELECT queue_name, kind, tenant, worst[1], worst[2], worst[3], worst[4]::integer FROM (
                SELECT *, row_number() OVER (PARTITION BY queue_name, kind ORDER BY worst[1] DESC) AS place
                FROM of_tenant
            ) AS ranked
            WHERE place <= {_MOST_TENANTS}
            UNION (
                SELECT DISTINCT ON (queue_name, kind)
                    queue_name, kind, tenant, longest[2], longest[1], longest[3], longest[4]::integer
                FROM of_tenant ORDER BY queue_name, kind, longest[1] DESC
            )
        ) AS wait (queue_name, kind, tenant, unchosen, seconds, ready_at, key_hash)
    """
    period = history.window(since, until, width)
    return history.read_summaries(database, known, Wait, sql, **period, queues=list(queues))


def ongoing(database: Database, job_counts: Sequence[JobCount], now: float) -> list[Wait]:
    """Return the worst waits, up to `now`, among the ready jobs that `job_counts` counted.

    A backlog may be too large to read. So this reads each kind's oldest job, the first job of each of its
    first lanes, and its queue's oldest jobs whose tenants are not paused.
    """
    if not job_counts:
        return []
    job = "kind, tenant, concurrency_key AS key, greatest(run_at, sent_at, ready_again_at) AS ready_at"
    ready = "state = 'queued' AND hold IS NULL"
    lane = "priority, coalesce(tenant, '')"
    same_kind = "queue_name = job_count.queue AND kind = job_count.kind"
    oldest = f"""
        SELECT tenant, concurrency_key AS key FROM dramatiq.queue
        WHERE {same_kind} AND run_at <= job_count.ready_at
            AND greatest(run_at, sent_at, ready_again_at) = job_count.ready_at
    """
    unpaused = f"""
        SELECT {job} FROM dramatiq.queue
        WHERE queue_name = line.queue AND coalesce(tenant, '') NOT IN (TABLE paused_tenant)
    """
    sql = f"""
        WITH job_count AS (
            SELECT * FROM unnest(%(queues)s, %(kinds)s, %(holds)s::text[], %(times)s)
                AS job_count (queue, kind, held, ready_at)
        ), paused_tenant AS MATERIALIZED (
            SELECT name FROM dramatiq.pause WHERE scope = 'tenant'
        ), candidate AS (
            -- The oldest job counts even if it has just started. It may also have been parked since.
            SELECT queue, kind, tenant, key, ready_at FROM job_count LEFT JOIN LATERAL (
                {oldest} AND held IS NULL AND {ready}
                UNION ALL {oldest} AND hold = coalesce(held, 'key')::dramatiq.hold LIMIT 1
            ) AS job ON true
            UNION ALL
            SELECT queue, head.* FROM job_count, LATERAL (
                WITH RECURSIVE head (number, priority, name) AS (
                    (
                        SELECT 1, {lane}, {job} FROM dramatiq.queue WHERE {ready} AND {same_kind}
                        ORDER BY {lane}, run_at LIMIT 1
                    )
                    UNION ALL
                    SELECT number + 1, next.* FROM head, LATERAL (
                        SELECT {lane}, {job} FROM dramatiq.queue
                        WHERE {ready} AND {same_kind} AND ({lane}) > (head.priority, head.name)
                        ORDER BY {lane}, run_at LIMIT 1
                    ) AS next
                    WHERE number < %(lanes)s
                )
                SELECT kind, tenant, key, ready_at FROM head
            ) AS head
            WHERE held IS NULL
            UNION ALL
            SELECT queue, old.* FROM (SELECT DISTINCT queue, held FROM job_count) AS line, LATERAL (
                ({unpaused} AND held IS NULL AND {ready} AND tenant IS NOT NULL
                    ORDER BY mtime LIMIT {_MOST_OLD_JOBS})
                UNION ALL
                ({unpaused} AND hold = held::dramatiq.hold AND run_at <= now()
                    ORDER BY run_at LIMIT {_MOST_OLD_JOBS})
            ) AS old
        )
        SELECT {_WAIT}, true FROM dramatiq.worst_waits((
            SELECT array_agg(
                (0, hashtext(key), 0, since, %(now)s - since, NULL, queue, kind, tenant)::dramatiq.long_wait
            )
            FROM (
                SELECT *, date_part('epoch', ready_at) AS since, row_number() OVER (
                    PARTITION BY queue, kind, tenant IN (TABLE paused_tenant) ORDER BY ready_at
                ) AS place
                FROM (
                    SELECT DISTINCT ON (queue, kind, tenant) * FROM candidate
                    ORDER BY queue, kind, tenant, ready_at
                ) AS of_tenant
            ) AS ranked
            WHERE place <= 20 AND since < %(now)s
        ))
    """
    return read(
        database,
        Wait,
        # The planner expects a sequential scan to find the job early, but it may be the table's last row. A
        # bitmap scan would go on through all of the kind's jobs after finding it.
        "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; " + sql,
        queues=[job_count.queue for job_count in job_counts],
        kinds=[job_count.kind for job_count in job_counts],
        holds=[job_count.hold for job_count in job_counts],
        times=[job_count.ready_at for job_count in job_counts],
        now=now,
        lanes=max(_MOST_LANES // len(job_counts), _FEWEST_LANES),
    )
