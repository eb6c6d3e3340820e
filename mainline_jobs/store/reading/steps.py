"""A job's steps, signals, progress and called children, for showing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

_STEP = "sort, name, occurrence, started_at, due_at, ended_at, ending"
# For a row of dramatiq.queue, the name of a signal that its job waits for.
AWAITED_SIGNAL = """CASE WHEN hold = 'time' AND forced THEN (
    SELECT min(name) FROM dramatiq.step
    WHERE step.job = message_id AND step.ending IS NULL AND sort = 'wait_for' AND step.claim <> 0
) END"""


@dataclass(frozen=True)
class StepRow:
    sort: str
    name: str
    occurrence: int
    started_at: datetime
    due_at: datetime | None
    ended_at: datetime | None
    ending: str | None
    stored: str | None  # Its value as it is stored, unless that is too large.
    size: int | None


@dataclass(frozen=True)
class StepValues:
    """What a job's steps have stored, which its errors may quote."""

    values: list[tuple[str, str]]  # Each step's name, and its value as it is stored.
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
    """A send that matched a waiting job's unique key stands for that job."""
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
    """The last so many steps, oldest first, without the values of more than `largest` bytes."""
    sql = f"""
        SELECT {_STEP},
            CASE WHEN coalesce(octet_length(value::text) <= %(largest)s, true) THEN value::text END,
            octet_length(value::text)
        FROM (
            SELECT * FROM dramatiq.step WHERE job = %(id)s
            ORDER BY started_at DESC, occurrence DESC LIMIT %(limit)s
        ) AS step
        ORDER BY started_at, occurrence
    """
    return read(database, StepRow, sql, id=id, limit=limit, largest=largest)


def values(database: Database, ids: Sequence[str], most: int, size: int) -> dict[str, StepValues]:
    """For those of these jobs that have steps: the values of at most so many, up to `size` bytes in all."""
    sql = """
        SELECT id::text, pairs::text, steps <= %(most)s AND bytes <= %(size)s
        FROM unnest(%(ids)s::uuid[]) AS id, LATERAL (
            SELECT count(*) AS steps, coalesce(max(so_far), 0) AS bytes,
                json_agg(ARRAY[name, value::text]) FILTER (WHERE value IS NOT NULL AND so_far <= %(size)s)
                    AS pairs
            FROM (
                -- The smallest first, since a secret is seldom large.
                SELECT name, value,
                    sum(pg_column_size(value)) OVER (ORDER BY pg_column_size(value) ROWS UNBOUNDED PRECEDING)
                        AS so_far
                FROM (SELECT name, value FROM dramatiq.step WHERE job = id LIMIT %(most)s + 1) AS step
            ) AS weighed
        ) AS found
        WHERE steps > 0
    """

    def of_job(id: str, pairs: str | None, complete: bool) -> tuple[str, StepValues]:
        return id, StepValues(list(dict.fromkeys(map(tuple, json.loads(pairs or "[]")))), complete)

    return dict(read(database, of_job, sql, ids=list(ids), most=most, size=size)) if ids else {}


def count(database: Database, id: str) -> int:
    return read_one(database, int, "SELECT count(*) FROM dramatiq.step WHERE job = %(id)s", id=id)


def waiting_in(database: Database, id: str) -> list[StepRow]:
    """The steps in which the job's last run was suspended, if that is how it ended."""
    sql = f"""
        SELECT {_STEP}, NULL, NULL FROM dramatiq.step
        WHERE job = %(id)s AND ending IS NULL AND claim = (
            SELECT CASE ending WHEN 'snoozed' THEN claim END FROM dramatiq.attempt WHERE message_id = %(id)s
            ORDER BY claim DESC LIMIT 1
        ) AND (SELECT state = 'queued' FROM dramatiq.queue WHERE message_id = %(id)s)
        ORDER BY started_at LIMIT 100
    """
    return read(database, StepRow, sql, id=id)


def pending_signals(database: Database, id: str, limit: int) -> list[SignalRow]:
    sql = """
        SELECT name, sent_at FROM dramatiq.signal WHERE job = %(id)s AND NOT taken
        ORDER BY number LIMIT %(limit)s
    """
    return read(database, SignalRow, sql, id=id, limit=limit)


def signalled(database: Database, id: str) -> bool:
    """Whether a signal has come in time for a step that still waits. It takes a worker to wake the job."""
    sql = """
        SELECT true FROM dramatiq.step JOIN dramatiq.signal USING (job, name)
        WHERE job = %(id)s AND sort = 'wait_for' AND ending IS NULL AND NOT taken
        AND sent_at <= coalesce(due_at, 'infinity')
        AND claim = (SELECT max(claim) FROM dramatiq.attempt WHERE message_id = %(id)s)
        LIMIT 1
    """
    return any(read(database, bool, sql, id=id))


def progress(database: Database, id: str) -> JobProgress | None:
    def whole(done: float, total: float | None, note: str | None) -> JobProgress:
        return JobProgress(_whole(done), total and _whole(total), note)

    sql = "SELECT done, total, note FROM dramatiq.progress WHERE job = %(id)s"
    return next(iter(read(database, whole, sql, id=id)), None)


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number


def children(database: Database, id: str) -> dict[str, int]:
    """How many of the jobs that it has called are in each state."""
    sql = """
        SELECT coalesce(ending, (SELECT state FROM dramatiq.job WHERE id = child), 'discarded'), count(*)
        FROM dramatiq.called WHERE called.job = %(id)s GROUP BY 1 ORDER BY 1
    """
    return dict(read(database, lambda state, jobs: (state, jobs), sql, id=id))
