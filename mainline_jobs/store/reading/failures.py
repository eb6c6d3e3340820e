"""Failures by kind and type of error. The counts come from the jobs, so they are what a retry would reach."""

from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading.rows import read

MOST_ATTEMPTS = 20_000
# Each job's message takes a look-up, so the groups share this many. Every group gets at least a few.
_SAMPLE, _LEAST_SAMPLE = 10_000, 20


@dataclass(frozen=True)
class Variant:
    """The jobs of a group, or of a sample of it, whose latest error has the same message."""

    kind: str
    error_type: str
    group_dead: int
    group_retrying: int
    attempts: int  # This and the next three fields describe the whole group.
    first_at: datetime
    last_at: datetime
    sampled: int
    messages: int  # How many different ones the sample has.
    jobs: int
    dead: int
    example: str  # A job's id.


@dataclass(frozen=True)
class RecentFailure:
    kind: str
    error_type: str
    attempts: int
    last_at: datetime
    last_job: str


def variants(database: Database, most: int) -> list[Variant]:
    """The `most` commonest messages of each group of dead and retrying jobs, the latest group first."""
    failing = " UNION ALL ".join(
        f"""(
            SELECT id, kind, error_type, attempt, changed_at, {state == "dead"} AS dead
            FROM dramatiq.job WHERE {Filter(state=state).where()} AND error_type IS NOT NULL
        )"""
        for state in ("dead", "retrying")
    )
    sql = f"""
        WITH grouped AS (
            -- Case is ignored, as it is by the filter that retries a group.
            SELECT kind, min(error_type) AS error_type, count(*) FILTER (WHERE dead) AS dead,
                count(*) AS jobs, sum(attempt) AS attempts, min(changed_at) AS first_at,
                max(changed_at) AS last_at, array_agg(id) AS ids,
                least(count(*), greatest({_SAMPLE} / count(*) OVER (), {_LEAST_SAMPLE})) AS sampled
            FROM ({failing}) AS job GROUP BY kind, lower(error_type)
        )
        -- A retrying job's attempt is the one that comes next.
        SELECT kind, error_type, grouped.dead, grouped.jobs - grouped.dead,
            attempts - (grouped.jobs - grouped.dead), first_at, last_at, sampled, variant.*
        FROM grouped CROSS JOIN LATERAL (
            SELECT count(*) OVER (), count(*) AS jobs, count(*) FILTER (WHERE ending <> 'retry'),
                max(picked.id::text) AS example
            FROM unnest(ARRAY(
                SELECT ids[n * grouped.jobs / sampled] FROM generate_series(1, sampled) AS n
            )) AS picked (id)
            LEFT JOIN LATERAL (
                SELECT error, ending FROM dramatiq.attempt
                WHERE message_id = picked.id AND error_type IS NOT NULL ORDER BY claim DESC LIMIT 1
            ) AS latest ON true
            GROUP BY error COLLATE "C" ORDER BY 2 DESC, 4 LIMIT %(most)s
        ) AS variant
        ORDER BY last_at DESC, kind, error_type, variant.jobs DESC, example
    """
    return read(database, Variant, sql, most=most)


def recent(database: Database) -> list[RecentFailure]:
    """The failures among the latest attempts that did not end in done, the latest first."""
    sql = f"""
        SELECT kind, error_type, count(*), max(ended_at),
            ((array_agg(message_id ORDER BY ended_at DESC))[1])::text
        FROM (
            SELECT message_id, kind, error_type, ending, ended_at FROM dramatiq.attempt
            ORDER BY ended_at DESC LIMIT {MOST_ATTEMPTS}
        ) AS latest
        WHERE ending IN ('retry', 'dead', 'crashed') AND error_type IS NOT NULL
        GROUP BY kind, error_type ORDER BY 4 DESC, kind, error_type
    """
    return read(database, RecentFailure, sql)
