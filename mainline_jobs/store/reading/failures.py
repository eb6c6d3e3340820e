"""Failures by kind and type of error. The counts come from the jobs, so they are what a retry would reach."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

MOST_ATTEMPTS = 20_000
# Reading a job's error text takes a look-up, so all groups share a sample of this many jobs. Every group gets
# at least the second number.
_SAMPLE, _LEAST_SAMPLE = 10_000, 40
# The dead jobs and those that wait to retry, even if their backoff is over, as in a pause. This avoids the
# view, whose states are slow to work out.
_FAILING = """
    SELECT message_id AS id, kind, error_type, attempt, mtime AS changed_at, state = 'rejected' AS dead,
        state = 'queued' AND (hold IS DISTINCT FROM 'time' OR run_at <= now()) AS ready
    FROM dramatiq.queue
    WHERE error_type IS NOT NULL AND NOT cancelled AND (
        state = 'rejected' OR attempt > 1 AND (hold IN ('time', 'key') OR state = 'queued' AND hold IS NULL)
    )
"""


@dataclass(frozen=True)
class FailureGroup:
    """A kind's dead and retrying jobs whose latest error is of one type."""

    kind: str
    error_type: str
    spellings: list[str]  # The spellings of that type. Case is ignored, as it is when a group is retried.
    jobs: int
    dead: int
    ready: int  # Those whose backoff is over, and that have yet to start again.
    attempts: int
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True)
class Variant:
    """The jobs of a group, or of a sample of it, whose latest error has the same message."""

    group: int  # The index of its group.
    sampled: int
    messages: int  # How many different messages the sample has.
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


def groups(database: Database) -> list[FailureGroup]:
    """The latest to fail first."""
    sql = f"""
        SELECT kind, min(error_type), array_agg(DISTINCT error_type), sum(jobs)::bigint,
            sum(jobs * dead::integer)::bigint, sum(jobs * ready::integer)::bigint,
            -- A retrying job's attempt is the one that comes next.
            sum(attempts - jobs * (NOT dead)::integer)::bigint, min(first_at), max(last_at)
        FROM (
            -- A separate step, since only these aggregates can be worked out in parallel.
            SELECT kind, error_type, dead, ready, count(*) AS jobs, sum(attempt) AS attempts,
                min(changed_at) AS first_at, max(changed_at) AS last_at
            FROM ({_FAILING}) AS job GROUP BY kind, error_type, dead, ready
        ) AS part
        GROUP BY kind, lower(error_type) ORDER BY max(last_at) DESC, 1, 2
    """
    return read(database, FailureGroup, sql)


def variants(database: Database, of: Sequence[FailureGroup], most: int) -> list[Variant]:
    """The `most` commonest messages of each group, in the groups' order."""
    share = _share([group.jobs for group in of])
    wanted = [
        {"place": place, "kind": group.kind, "error_type": name, "one_in": math.ceil(group.jobs / share)}
        for place, group in enumerate(of)
        for name in group.spellings
    ]
    sql = f"""
        WITH picked AS MATERIALIZED (
            SELECT place, id, dead FROM ({_FAILING}) AS job
            JOIN json_to_recordset(%(wanted)s) AS wanted (place int, kind text, error_type text, one_in int)
                USING (kind, error_type)
            WHERE mod(uuid_hash(id), one_in) = 0
        )
        SELECT place, sampled, messages, jobs, dead, example FROM (
            SELECT place, sum(count(*)) OVER same::bigint AS sampled, count(*) OVER same AS messages,
                count(*) AS jobs, count(*) FILTER (WHERE dead) AS dead, max(id::text) AS example,
                row_number() OVER (same ORDER BY count(*) DESC, max(id::text)) AS rank
            FROM picked LEFT JOIN LATERAL (
                SELECT error FROM dramatiq.attempt
                WHERE message_id = picked.id AND error_type IS NOT NULL ORDER BY claim DESC LIMIT 1
            ) AS latest ON true
            GROUP BY place, error COLLATE "C" WINDOW same AS (PARTITION BY place)
        ) AS variant
        WHERE rank <= %(most)s ORDER BY place, rank
    """
    return read(database, Variant, sql, wanted=json.dumps(wanted), most=most)


def _share(sizes: Sequence[int]) -> int:
    """Return the most jobs to sample in one group. What the small groups leave goes to the large ones."""
    left = _SAMPLE
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - done)):
            return max(share, _LEAST_SAMPLE)
        left -= size
    return _SAMPLE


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
