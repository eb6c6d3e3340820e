"""A job's steps, signals, progress and called children, for showing."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

STEP_COLUMNS = "sort, name, occurrence, started_at, due_at, ended_at, ending, signals"


def in_order(direction: str = "ASC") -> str:
    """The order in which a job's steps began. Schema version 2 stored none, so its steps go by the clock."""
    return ", ".join(f"{key} {direction}" for key in ("coalesce(began, 0)", "started_at", "occurrence"))


class StepName(NamedTuple):
    name: str
    occurrence: int

    @property
    def label(self) -> str:
        """The step's name as operators read and type it. One that looks numbered always gets its number."""
        plain = self.occurrence == 1 and not re.search(r" #\d+$", self.name)
        return self.name if plain else f"{self.name} #{self.occurrence}"


@dataclass(frozen=True)
class StepRow:
    sort: str
    name: str
    occurrence: int
    started_at: datetime
    due_at: datetime | None
    ended_at: datetime | None
    ending: str | None
    signals: Sequence[str] | None
    stored: str | None  # Its value as it is stored, unless that is too large.
    size: int | None

    @property
    def step(self) -> StepName:
        return StepName(self.name, self.occurrence)


@dataclass(frozen=True)
class FailureRow:
    name: str
    occurrence: int
    failed_at: datetime
    error_type: str
    error: str
    traceback: str
    has_row: bool  # Whether its step has a row in the table `step`.
    is_final: bool  # Whether its step is stored as failed, and so raises in every later run.

    @property
    def step(self) -> StepName:
        return StepName(self.name, self.occurrence)


@dataclass(frozen=True)
class StepValues:
    """What a job's steps have stored, which its errors may quote."""

    values: list[tuple[str, str, str]]  # Each step's sort and name, and its value as it is stored.
    complete: bool


@dataclass(frozen=True)
class SignalRow:
    name: str
    sent_at: datetime


@dataclass(frozen=True)
class JobProgress:
    done: float
    total: float | None
    note: str | None


@dataclass(frozen=True)
class Summary:
    id: str
    kind: str
    state: str
    attempt: int
    tenant: str | None
    result: str | None
    error_type: str | None


def summary(database: Database, id: str) -> Summary | None:
    """Return a job's summary. The id of a send that was merged gives the job that it was merged into."""
    sql = """
        SELECT id::text, kind, state, attempt, tenant,
            (
                SELECT result::text FROM dramatiq.queue
                WHERE message_id = id AND coalesce(result_ttl > now(), true)
            ),
            error_type
        FROM dramatiq.job WHERE id = coalesce(
            (SELECT message_id FROM dramatiq.queue WHERE message_id = %(id)s),
            (SELECT job FROM dramatiq.duplicate WHERE message_id = %(id)s)
        )
    """
    return next(iter(read(database, Summary, sql, id=id)), None)


def latest(database: Database, id: str, limit: int | None, largest: int | None) -> list[StepRow]:
    """Return a job's last `limit` steps, oldest first, leaving out values of more than `largest` bytes."""
    sql = f"""
        SELECT {STEP_COLUMNS},
            CASE WHEN coalesce(octet_length(value::text) <= %(largest)s, true) THEN value::text END,
            octet_length(value::text)
        FROM (
            SELECT * FROM dramatiq.step WHERE job = %(id)s
            ORDER BY {in_order("DESC")} LIMIT %(limit)s
        ) AS step
        ORDER BY {in_order()}
    """
    return read(database, StepRow, sql, id=id, limit=limit, largest=largest)


def values(database: Database, ids: Sequence[str], most: int, size: int) -> dict[str, StepValues]:
    """Return the values that these jobs' steps have stored: for each job, `most` values and `size` bytes."""
    sql = """
        SELECT id::text, stored::text, steps <= %(most)s AND bytes <= %(size)s
        FROM unnest(%(ids)s::uuid[]) AS id, LATERAL (
            SELECT count(*) AS steps, coalesce(max(so_far), 0) AS bytes,
                json_agg(ARRAY[sort, name, value::text])
                    FILTER (WHERE value IS NOT NULL AND so_far <= %(size)s) AS stored
            FROM (
                -- The smallest first, since a secret is seldom large.
                SELECT sort, name, value,
                    sum(pg_column_size(value)) OVER (ORDER BY pg_column_size(value) ROWS UNBOUNDED PRECEDING)
                        AS so_far
                FROM (SELECT sort, name, value FROM dramatiq.step WHERE job = id LIMIT %(most)s + 1) AS step
            ) AS weighed
        ) AS found
        WHERE steps > 0
    """

    def of_job(id: str, stored: str | None, complete: bool) -> tuple[str, StepValues]:
        return id, StepValues(list(dict.fromkeys(map(tuple, json.loads(stored or "[]")))), complete)

    return dict(read(database, of_job, sql, ids=list(ids), most=most, size=size)) if ids else {}


def failures(database: Database, id: str, limit: int | None) -> list[FailureRow]:
    """Return the last `limit` failures of a job's steps, oldest first."""
    sql = """
        SELECT name, occurrence, failed_at, error_type, error, traceback, stored > 0, coalesce(final, false)
        FROM (
            SELECT * FROM dramatiq.step_failure WHERE job = %(id)s
            ORDER BY claim DESC, number DESC LIMIT %(limit)s
        ) AS failure, LATERAL (
            SELECT count(*) AS stored, bool_or(ending = 'failed') AS final FROM dramatiq.step
            WHERE (job, name, occurrence) = (failure.job, failure.name, failure.occurrence)
                AND sort IN ('run', 'backoff')
        ) AS step
        ORDER BY claim, number
    """
    return read(database, FailureRow, sql, id=id, limit=limit)


def failed_waits(database: Database, id: str) -> dict[str, StepName]:
    """The last wait that raises TimeoutError in every run, and the last call that raises ResultFailure.

    For an asyncio timeout, it is the first step that was cut off.
    """
    sql = f"""
        WITH its AS MATERIALIZED (
            SELECT sort, name, occurrence, began, position, started_at, ending FROM dramatiq.step
            WHERE job = %(id)s AND (ending IS DISTINCT FROM 'done' OR sort = 'timer')
        ), last AS (
            SELECT * FROM its WHERE ending = 'timeout' OR sort = 'timer' AND ending = 'done'
            ORDER BY coalesce(position, 0) DESC, started_at DESC LIMIT 1
        )
        SELECT 'TimeoutError', name, occurrence FROM last WHERE sort <> 'timer'
        UNION ALL (
            SELECT 'TimeoutError', name, occurrence FROM its
            WHERE sort <> 'timer' AND coalesce(ending, 'abandoned') = 'abandoned' AND EXISTS (
                SELECT FROM last WHERE sort = 'timer' AND coalesce(its.position > position, true)
            )
            ORDER BY {in_order()} LIMIT 1
        )
        -- A call's failure has no position until the job has gone on from it.
        UNION ALL (
            SELECT 'ResultFailure', name, occurrence FROM its
            WHERE sort = 'call' AND ending = 'failed' AND position IS NOT NULL ORDER BY position DESC LIMIT 1
        )
    """
    return dict(read(database, lambda error, *step: (error, StepName(*step)), sql, id=id))


def count(database: Database, id: str) -> tuple[int, int]:
    """Count a job's steps and their failures.

    A step and its backoff count as one. A timeout counts only if it has expired or the job is suspended in
    it.
    """
    sql = """
        SELECT count(DISTINCT (replace(sort, 'backoff', 'run'), name, occurrence)),
            (SELECT count(*) FROM dramatiq.step_failure WHERE job = %(id)s)
        FROM dramatiq.step WHERE job = %(id)s AND (sort <> 'timer' OR coalesce(ending = 'done', claim <> 0))
    """
    return read_one(database, lambda steps, failures: (steps, failures), sql, id=id)


def pending_signals(database: Database, id: str, limit: int) -> list[SignalRow]:
    sql = """
        SELECT name, sent_at FROM dramatiq.signal WHERE job = %(id)s AND NOT taken
        ORDER BY number LIMIT %(limit)s
    """
    return read(database, SignalRow, sql, id=id, limit=limit)


def progress(database: Database, id: str) -> JobProgress | None:
    def whole(done: float, total: float | None, note: str | None) -> JobProgress:
        return JobProgress(_whole(done), total and _whole(total), note)

    sql = "SELECT done, total, note FROM dramatiq.progress WHERE job = %(id)s"
    return next(iter(read(database, whole, sql, id=id)), None)


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number


def children(database: Database, id: str) -> dict[str, int]:
    """Count the jobs that this job has called, by state."""
    sql = """
        SELECT coalesce(ending, (SELECT state FROM dramatiq.job WHERE id = child), 'discarded'), count(*)
        FROM dramatiq.called WHERE called.job = %(id)s GROUP BY 1 ORDER BY 1
    """
    return dict(read(database, lambda state, jobs: (state, jobs), sql, id=id))
