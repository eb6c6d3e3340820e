"""Attempts, summed up. A query reads a bounded number of them, so a busy database gives a shorter period."""

from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

MOST_ATTEMPTS = 50_000
# An attempt's concurrency key. Only the job's own row has it, so ask this of few attempts.
KEY = "coalesce(key, (SELECT concurrency_key FROM dramatiq.queue WHERE message_id = id))"


def _ended(condition: str, order: str) -> str:
    # Not the history view, through which a LIMIT does not reach the indexes.
    return f"""
        (
            SELECT NULL::uuid AS id, queue_name AS queue, kind, tenant, concurrency_key AS key, worker,
                greatest(run_at, sent_at, ready_again_at) AS ready_at, started_at, mtime AS ended_at,
                'done' AS ending, 1 AS jobs
            FROM dramatiq.queue WHERE state = 'done' AND mtime {condition}
            ORDER BY mtime {order} LIMIT %(most)s
        ) UNION ALL (
            SELECT message_id, queue_name, kind, tenant, NULL, worker,
                ready_at, started_at, ended_at, ending, 1
            FROM dramatiq.attempt WHERE ended_at {condition} ORDER BY ended_at {order} LIMIT %(most)s
        ) UNION ALL (
            SELECT NULL, queue_name, kind, tenant, concurrency_key, NULL,
                ready_at, ended_at, ended_at, 'left', greatest(late, 1)
            FROM dramatiq.ended_wait WHERE ended_at {condition} ORDER BY ended_at {order} LIMIT %(most)s
        )
    """


def attempts(*, later: bool = False) -> str:
    """A query for those that ended in a period or are still running, and perhaps those that ended `later`.

    Jobs that left their queue while they waited are there too, as an attempt that took no time.
    """
    return f"""
        {_ended("BETWEEN %(since)s AND %(until)s", "DESC")}
        UNION ALL
        SELECT NULL, queue_name, kind, tenant, concurrency_key, worker,
            greatest(run_at, sent_at, ready_again_at), started_at, now(), 'running', 1
        FROM dramatiq.queue WHERE state = 'consumed'
        {"UNION ALL" + _ended("> %(until)s", "ASC") if later else ""}
    """


@dataclass(frozen=True)
class Period:
    since: datetime
    until: datetime


@dataclass(frozen=True)
class Record:
    """How one kind has fared in one queue."""

    queue: str
    kind: str
    done: int = 0
    done_lately: int = 0
    failed_lately: int = 0
    mean_duration: float | None = None
    late: int = 0  # Waits that were longer than the queue's max_wait.


@dataclass(frozen=True)
class Cell:
    """A kind's attempts that started in one step of a period and ended in one. Times are in steps."""

    queue: str
    kind: str
    first: int
    last: int
    attempts: int
    starts: float  # The sum of their starts, and of their ends, each cut to the period.
    ends: float
    earliest_ready: float
    longest_wait: float | None  # In seconds. None if they all started before the period.


def affordable(database: Database, period: Period) -> Period:
    """The latest part of a period that does not hold too many attempts to read."""
    sql = """
        SELECT greatest(
            %(since)s,
            (SELECT mtime FROM dramatiq.queue WHERE state = 'done' AND mtime BETWEEN %(since)s AND %(until)s
                ORDER BY mtime DESC OFFSET %(most)s LIMIT 1),
            (SELECT ended_at FROM dramatiq.attempt WHERE ended_at BETWEEN %(since)s AND %(until)s
                ORDER BY ended_at DESC OFFSET %(most)s LIMIT 1),
            (SELECT ended_at FROM dramatiq.ended_wait WHERE ended_at BETWEEN %(since)s AND %(until)s
                ORDER BY ended_at DESC OFFSET %(most)s LIMIT 1)
        ), %(until)s
    """
    return read_one(database, Period, sql, **vars(period), most=MOST_ATTEMPTS)


def active(database: Database, period: Period) -> Period | None:
    """From the first sign of an attempt in a period to the last."""
    sql = f"""
        SELECT greatest(min(least(ready_at, started_at)), %(since)s), least(max(ended_at), %(until)s)
        FROM ({attempts()}) AS attempt HAVING count(*) > 0
    """
    return next(iter(read(database, Period, sql, **vars(period), most=MOST_ATTEMPTS)), None)


def records(database: Database, period: Period, lately: datetime) -> list[Record]:
    sql = f"""
        SELECT queue, kind,
            count(*) FILTER (WHERE ending = 'done'),
            count(*) FILTER (WHERE ending = 'done' AND ended_at >= %(lately)s),
            count(*) FILTER (WHERE ending IN ('retry', 'dead', 'crashed') AND ended_at >= %(lately)s),
            date_part('epoch', avg(ended_at - started_at) FILTER (WHERE ending NOT IN ('running', 'left'))),
            coalesce(sum(jobs) FILTER (WHERE started_at - ready_at > max_wait AND started_at >= %(since)s), 0)
        FROM ({attempts()}) AS attempt LEFT JOIN dramatiq.declared_queue ON name = queue
        GROUP BY queue, kind
    """
    return read(database, Record, sql, **vars(period), lately=lately, most=MOST_ATTEMPTS)


def cells(database: Database, period: Period, steps: int) -> list[Cell]:
    """Every attempt that ran or waited in a period. One that started after it has `first` = `steps`."""
    place = "least(greatest(date_part('epoch', {} - %(since)s) / %(step)s, 0), %(steps)s)"
    sql = f"""
        SELECT queue, kind, floor(started)::integer, floor(ended)::integer, count(*),
            sum(started), sum(ended), date_part('epoch', min(ready_at) - %(since)s) / %(step)s,
            date_part('epoch', max(started_at - ready_at) FILTER (WHERE started_at >= %(since)s))
        FROM (
            SELECT queue, kind, ready_at, started_at,
                {place.format("started_at")} AS started, {place.format("ended_at")} AS ended
            FROM ({attempts(later=True)}) AS attempt
            WHERE ready_at < %(until)s AND started_at IS NOT NULL
            OFFSET 0  -- Or each use of a column computes it again.
        ) AS placed
        GROUP BY 1, 2, 3, 4
    """
    step = (period.until - period.since).total_seconds() / steps
    return read(database, Cell, sql, **vars(period), step=step, steps=steps, most=MOST_ATTEMPTS)
