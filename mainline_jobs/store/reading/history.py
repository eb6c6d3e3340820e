"""Attempts, summed up. A query reads a bounded number of them, so a busy database gives a shorter period."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

MOST_ATTEMPTS = 50_000


def _ended(condition: str, order: str) -> str:
    # Not the history view, through which a LIMIT does not reach the indexes.
    return f"""
        (
            SELECT queue_name AS queue, kind, greatest(run_at, sent_at) AS ready_at, started_at,
                mtime AS ended_at, 'done' AS ending
            FROM dramatiq.queue WHERE state = 'done' AND mtime {condition}
            ORDER BY mtime {order} LIMIT %(most)s
        ) UNION ALL (
            SELECT queue_name, kind, ready_at, started_at, ended_at, ending
            FROM dramatiq.attempt WHERE ended_at {condition} ORDER BY ended_at {order} LIMIT %(most)s
        )
    """


# Those that ended in the period, and those that are still running.
_ATTEMPTS = f"""
    {_ended("BETWEEN %(since)s AND %(until)s", "DESC")}
    UNION ALL
    SELECT queue_name, kind, greatest(run_at, sent_at), started_at, now(), 'running'
    FROM dramatiq.queue WHERE state = 'consumed'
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
    late: int = 0  # Attempts that waited longer than the queue's max_wait.
    worst: list[float] | None = None  # The longest of those waits, and its end in seconds since the epoch.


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
                ORDER BY ended_at DESC OFFSET %(most)s LIMIT 1)
        ), %(until)s
    """
    return read_one(database, Period, sql, **vars(period), most=MOST_ATTEMPTS)


def active(database: Database, period: Period) -> Period | None:
    """From the first sign of an attempt in a period to the last."""
    sql = f"""
        SELECT greatest(min(least(ready_at, started_at)), %(since)s), least(max(ended_at), %(until)s)
        FROM ({_ATTEMPTS}) AS attempt HAVING count(*) > 0
    """
    return next(iter(read(database, Period, sql, **vars(period), most=MOST_ATTEMPTS)), None)


def records(database: Database, period: Period, lately: datetime) -> list[Record]:
    sql = f"""
        SELECT queue, kind,
            count(*) FILTER (WHERE ending = 'done'),
            count(*) FILTER (WHERE ending = 'done' AND ended_at >= %(lately)s),
            count(*) FILTER (WHERE ending IN ('retry', 'dead', 'crashed') AND ended_at >= %(lately)s),
            date_part('epoch', avg(ended_at - started_at) FILTER (WHERE ending <> 'running')),
            count(*) FILTER (WHERE started_at - ready_at > max_wait AND started_at >= %(since)s),
            max(ARRAY[date_part('epoch', started_at - ready_at), date_part('epoch', started_at)])
                FILTER (WHERE started_at - ready_at > max_wait AND started_at >= %(since)s)
        FROM ({_ATTEMPTS}) AS attempt LEFT JOIN dramatiq.declared_queue ON name = queue
        GROUP BY queue, kind
    """
    return read(database, Record, sql, **vars(period), lately=lately, most=MOST_ATTEMPTS)


def thread_time(
    database: Database, period: Period, waits: Mapping[str, Period]
) -> list[tuple[str, str, float]]:
    """The seconds for which each kind held each queue's threads during that queue's wait."""
    sql = f"""
        SELECT queue, kind, date_part('epoch', sum(least(ended_at, until) - greatest(started_at, since)))
        FROM ({_ATTEMPTS}) AS attempt
        JOIN unnest(%(queues)s, %(starts)s, %(ends)s) AS wait (queue, since, until) USING (queue)
        WHERE started_at < until AND ended_at > since
        GROUP BY queue, kind
    """
    starts, ends = [wait.since for wait in waits.values()], [wait.until for wait in waits.values()]
    return read(
        database,
        lambda *row: row,
        sql,
        since=max(period.since, min(starts)),
        until=period.until,
        most=MOST_ATTEMPTS,
        queues=list(waits),
        starts=starts,
        ends=ends,
    )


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
            FROM ({_ATTEMPTS} UNION ALL {_ended("> %(until)s", "ASC")}) AS attempt
            WHERE ready_at < %(until)s AND started_at IS NOT NULL
            OFFSET 0  -- Or each use of a column computes it again.
        ) AS placed
        GROUP BY 1, 2, 3, 4
    """
    step = (period.until - period.since).total_seconds() / steps
    return read(database, Cell, sql, **vars(period), step=step, steps=steps, most=MOST_ATTEMPTS)
