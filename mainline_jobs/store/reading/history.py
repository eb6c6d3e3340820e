"""The summaries of thread time and waits. Times are in seconds since the epoch, but for a `Period`'s.

The last few seconds are not in the tables yet. Each query summarises those for itself, in the same snapshot.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil, floor, inf
from typing import Any, NamedTuple, TypeVar

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

T = TypeVar("T")

# If more attempts than this are unsummarised, a reader leaves them to the workers, and reports that time as
# unknown.
MOST_UNSUMMARISED = 300_000

_WITH_FRESH = """
    WITH fresh AS MATERIALIZED (
        SELECT * FROM dramatiq.summaries_between(dramatiq.summarised_until(), now()) WHERE %(with_fresh)s
    ), fresh_summary AS (SELECT (summary).* FROM fresh WHERE (summary).kind IS NOT NULL),
    fresh_wait AS (SELECT (wait).* FROM fresh WHERE (wait).kind IS NOT NULL)
"""


@dataclass(frozen=True)
class Period:
    since: datetime
    until: datetime

    @classmethod
    def between(cls, since: float, until: float) -> "Period":
        return cls(datetime.fromtimestamp(since, UTC), datetime.fromtimestamp(until, UTC))

    @property
    def seconds(self) -> float:
        return (self.until - self.since).total_seconds()


@dataclass(frozen=True)
class Coverage:
    """The time that the history knows about."""

    now: float
    since: float
    until: float  # Now, unless the summaries are too far behind.
    kept: Mapping[int, float]  # For each width, the narrowest first, for how many seconds it is kept.

    def widths_at(self, moment: float) -> list[int]:
        """Return the widths whose summaries of this moment are still kept, the narrowest first."""
        return [width for width, kept in self.kept.items() if moment >= self.now - kept] or [max(self.kept)]


@dataclass(frozen=True)
class Record:
    """One kind's recent totals in one queue."""

    queue: str
    kind: str
    done: int = 0
    done_lately: int = 0
    failed_lately: int = 0
    mean_duration: float | None = None
    late: int = 0  # Waits that were longer than the queue's max_wait.


class Cell(NamedTuple):
    """What a kind did in one stretch of time."""

    queue: str
    kind: str
    since: float
    until: float
    thread_seconds: float
    unheard_seconds: float
    brief_wait: float | None  # The longest of the waits that were too brief to be kept one by one.


class WaitCell(NamedTuple):
    """A kind's long waits that ended in one step of a period, or just before its first or after its last."""

    queue: str
    kind: str
    step: int
    earliest_ready: float
    longest: float
    paused: bool  # Whether a pause explains most of each.


def summaries(width: str, condition: str) -> str:
    """Return SQL for the stored and fresh summaries that meet a condition. Run it with `read_summaries`."""
    return f"""(
        SELECT * FROM dramatiq.summary WHERE width = {width} AND {condition}
        UNION ALL SELECT * FROM fresh_summary WHERE {condition}
    )"""


# The same for the long waits that overlap a period. A wait is kept with the summary in which it ended.
_OVERLAPS = "starts_at >= %(first)s AND ready_at < %(before)s AND ready_at + seconds >= %(after)s"
LONG_WAITS = f"""(
    SELECT * FROM dramatiq.long_wait WHERE width = %(width)s AND {_OVERLAPS}
    UNION ALL SELECT * FROM fresh_wait WHERE {_OVERLAPS}
)"""


def window(since: float, until: float, width: int) -> dict[str, float]:
    """A query's parameters for a period. The summaries that overlap it are those from `first` to `last`."""
    first, last = whole_periods(since, until, width)
    # A wide summary's worst wait may be just outside the period, and stand for another that is inside it.
    after, before = (since, until) if width == 1 else (first, last)
    ends = {"since": since, "until": until, "first": first, "last": last, "after": after, "before": before}
    return ends | {"width": width}


def whole_periods(since: float, until: float, width: int) -> tuple[int, int]:
    return floor(since / width) * width, ceil(until / width) * width


def read_summaries(
    database: Database, known: Coverage, make: Callable[..., T], sql: str, /, **parameters: object
) -> list[T]:
    """Run a query that may use `fresh_summary` and `fresh_wait`, which cover the seconds not yet stored."""
    return read(database, make, _WITH_FRESH + sql, with_fresh=known.until == known.now, **parameters)


def coverage(database: Database) -> Coverage:
    sql = """
        SELECT date_part('epoch', statement_timestamp()),
            (SELECT date_part('epoch', min(since)) FROM dramatiq.summarised),
            CASE WHEN dramatiq.unsummarised_reach(%(most)s) IS NOT NULL
                THEN date_part('epoch', dramatiq.summarised_until()) END,
            ARRAY(SELECT ARRAY[width, date_part('epoch', kept)] FROM dramatiq.summary_widths() ORDER BY width)
    """

    def make(now: float, since: float | None, until: float | None, widths: list[list[float]]) -> Coverage:
        kept = {int(width): seconds for width, seconds in widths}
        since = max(-inf if since is None else since, now - max(kept.values()))
        return Coverage(now, since, now if until is None else max(until, since), kept)

    return read_one(database, make, sql, most=MOST_UNSUMMARISED)


def active(
    database: Database, known: Coverage, since: float, until: float, width: int
) -> tuple[float, float] | None:
    """Return the first and last times in a period at which any job ran or waited."""
    sql = f"""
        SELECT greatest(min(since), %(since)s), least(max(until), %(until)s) FROM (
            SELECT starts_at, starts_at + width
            FROM {summaries("%(width)s", "starts_at >= %(first)s AND starts_at < %(last)s")} AS summary
            UNION ALL SELECT ready_at, ready_at + seconds FROM {LONG_WAITS} AS wait
        ) AS sign (since, until)
        HAVING count(*) > 0
    """
    found = read_summaries(database, known, lambda *ends: ends, sql, **window(since, until, width))
    return next(iter(found), None)


def records(database: Database, known: Coverage, since: float, lately: float) -> list[Record]:
    # The narrowest summaries are read from `seam` on, so that the rates start at the right second.
    narrow, wide, *_ = known.kept
    # Leave out summaries of the future, which exist if the clock has been set back.
    recent = "starts_at >= %(seam)s AND starts_at <= date_part('epoch', now())::bigint"
    sql = f"""
        SELECT queue_name, kind, sum(done),
            coalesce(sum(done) FILTER (WHERE starts_at >= %(lately)s), 0),
            coalesce(sum(failed) FILTER (WHERE starts_at >= %(lately)s), 0),
            sum(run_seconds) / nullif(sum(ended), 0), sum(late)
        FROM (
            {summaries(str(wide), "starts_at > %(first)s AND starts_at < %(seam)s")}
            UNION ALL {summaries(str(narrow), recent)}
        ) AS summary
        GROUP BY queue_name, kind
    """
    seam = int(lately) // wide * wide
    return read_summaries(
        database, known, Record, sql, first=int(since) - wide, lately=int(lately), seam=seam
    )


def cells(
    database: Database, known: Coverage, since: float, until: float, width: int, stretch: int, steps: int
) -> tuple[list[Cell], list[WaitCell]]:
    """The summaries that overlap a period, added up by `stretch` seconds, and its long waits by step."""
    sql = f"""
        SELECT (
            SELECT coalesce(json_agg(json_build_array(
                queue_name, kind, since, least(since + %(stretch)s, (SELECT date_part('epoch', now()))),
                held, unheard, brief
            )), '[]')
            FROM (
                SELECT queue_name, kind, starts_at / %(stretch)s * %(stretch)s AS since,
                    sum(thread_seconds) AS held, sum(unheard_seconds) AS unheard, max(brief_wait) AS brief
                FROM {summaries("%(width)s", "starts_at >= %(from)s AND starts_at < %(to)s")} AS summary
                GROUP BY 1, 2, 3
            ) AS cell
        ), (
            SELECT coalesce(json_agg(json_build_array(
                queue_name, kind, step, earliest, longest, paused
            )), '[]')
            FROM (
                SELECT queue_name, kind, min(ready_at) AS earliest, max(seconds) AS longest,
                    width_bucket(ready_at + seconds, %(since)s::float8, %(until)s::float8, %(steps)s) - 1
                        AS step, unchosen < seconds / 2 AS paused
                FROM {LONG_WAITS} AS wait GROUP BY queue_name, kind, step, paused
            ) AS cell
        )
    """

    def make(summed: list[list[Any]], waits: list[list[Any]]) -> tuple[list[Cell], list[WaitCell]]:
        return list(map(Cell._make, summed)), list(map(WaitCell._make, waits))

    start, end = whole_periods(since, until, stretch)
    parameters = window(since, until, width) | {"from": start, "to": end}
    return read_summaries(database, known, make, sql, **parameters, stretch=stretch, steps=steps)[0]
