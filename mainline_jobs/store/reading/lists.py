"""Finding the ids of the jobs that match a filter: counted, in pages, or by their text."""

import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from mainline_jobs.model import STATES
from mainline_jobs.store.database import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading.jobs import LATEST_ERROR
from mainline_jobs.store.reading.names import ascii_like_pattern
from mainline_jobs.store.reading.rows import read, read_one
from mainline_jobs.store.reading.step_waits import AWAITED_EVENTS, AWAITED_SIGNALS

MOST_COUNTED = 100_000  # The most done jobs to count. Other states are always counted in full.
MOST_SEARCHED = 50_000
_MOST_CANDIDATES = 5000
_NOT_DONE = set(STATES) - {"done"}
# A job's end is worked out from its worker's clock, so it may appear a little earlier than its send.
_SLACK = timedelta(seconds=1)


@dataclass(frozen=True)
class Place:
    """A job's place in the order of sending, which nothing that happens to the job can change."""

    sent_at: datetime
    id: str


@dataclass(frozen=True)
class Stretch:
    """Where a page of jobs starts: before a place, newest first, or if `newer`, after it, oldest first."""

    start: Place | None = None
    newer: bool = False


@dataclass(frozen=True)
class Total:
    jobs: int
    exact: bool


@dataclass(frozen=True)
class Candidate:
    """A job whose stored text may match a search, or else the last job that the search reached."""

    place: Place
    is_last: bool


def count(database: Database, wanted: Filter) -> Total:
    others = " + ".join(
        f"(SELECT count(*) FROM dramatiq.job WHERE {condition})" for condition in wanted.conditions(_NOT_DONE)
    )
    sql = f"""
        SELECT {others} + count(*), count(*) < {MOST_COUNTED}
        FROM (SELECT FROM dramatiq.job WHERE {wanted.where(["done"])} LIMIT {MOST_COUNTED}) AS done
    """
    return read_one(database, Total, sql, **vars(wanted))


def last_changed(database: Database, wanted: Filter, limit: int) -> list[str]:
    order = "ORDER BY changed_at DESC, id DESC LIMIT %(limit)s"
    branches = " UNION ALL ".join(
        f"(SELECT id, changed_at FROM dramatiq.job WHERE {condition} {order})"
        for condition in wanted.conditions()
    )
    sql = f"SELECT found.id::text FROM (SELECT * FROM ({branches}) AS job {order}) AS found"
    return read(database, str, sql, **vars(wanted), limit=limit)


def places(database: Database, wanted: Filter, stretch: Stretch, limit: int, total: Total) -> list[Place]:
    """Return a page of the matching jobs, in the order of sending."""
    # Where few done jobs match, finding a floor would only read them all once more.
    floor = None if total.exact else _floor(database, wanted, stretch, limit)
    sql = f"SELECT sent_at, id::text FROM ({_in_order(wanted, stretch, limit)}) AS job"
    return read(database, Place, sql, **_parameters(wanted, stretch), floor=floor)


def candidates(
    database: Database, wanted: Filter, stretch: Stretch, text: str, patience: timedelta
) -> list[Candidate]:
    """Return every job that holds `text`, and some that do not, as far as can be read within `patience`."""
    # Each message is looked up afterwards, since sorting a large backlog with them would spill to disk.
    ordered = _in_order(wanted, stretch, MOST_SEARCHED)
    body = f"""(
        SELECT lower(concat(message, {AWAITED_SIGNALS}, {AWAITED_EVENTS}, CASE WHEN state <> 'done' THEN (
            SELECT concat(failed.error_type, ' ', error) FROM {LATEST_ERROR} AS failed
        ) END) COLLATE "C")
        FROM dramatiq.queue WHERE message_id = job.id
    )"""
    sql = f"""
        SELECT sent_at, id::text, is_last FROM (
            -- The subquery is run once, so the clock starts when the sorting is over.
            SELECT *, row_number() OVER () = {MOST_SEARCHED}
                OR clock_timestamp() > (SELECT clock_timestamp() + %(patience)s) AS is_last
            FROM ({ordered}) AS job
        ) AS job
        -- Once time is up every row passes unread, so the limit soon ends the query.
        WHERE is_last OR {body} LIKE ANY (ARRAY[%(ascii)s, '{{"base64"%%'])
            AND (%(other)s = '' OR {body} ~ %(other)s)
        LIMIT {_MOST_CANDIDATES}
    """
    parameters = _parameters(wanted, stretch) | _patterns(text)
    parameters |= {"patience": patience, "floor": _floor(database, wanted, stretch, MOST_SEARCHED)}
    found = read(database, lambda time, id, last: Candidate(Place(time, id), last), sql, **parameters)
    if len(found) == _MOST_CANDIDATES:
        found.append(Candidate(found.pop().place, is_last=True))
    return found


def with_idempotency_key(database: Database, wanted: Filter, key: str) -> list[Place]:
    """The job of each routed kind that has this key, however old it is."""
    sql = f"""
        SELECT sent_at, id::text FROM dramatiq.job WHERE id = ANY (ARRAY(
            SELECT found.message_id
            FROM (SELECT kind FROM dramatiq.route UNION SELECT %(kind)s::text) AS known,
                dramatiq.job_with_key(known.kind, %(key)s) AS found
        )) AND {wanted.where()}
        ORDER BY sent_at DESC
    """
    return read(database, Place, sql, **vars(wanted), key=key)


def _floor(database: Database, wanted: Filter, stretch: Stretch, limit: int) -> datetime | None:
    """Return a time after which all of a page's first `limit` done jobs ended, to bound the scan for them.

    No index has jobs in the order of sending, since every send would pay for it. But one has done jobs by
    their end, and a job ends after it is sent.
    """
    if stretch.start and stretch.newer:
        return stretch.start.sent_at - _SLACK
    sql = f"""
        SELECT sent_at - %(slack)s FROM (
            SELECT sent_at FROM dramatiq.job
            WHERE {wanted.where(["done"])}
                AND (%(time)s IS NULL OR changed_at < %(time)s::timestamptz - %(slack)s)
            ORDER BY changed_at DESC LIMIT {limit + 2000}
        ) AS latest
        ORDER BY sent_at DESC OFFSET {limit} LIMIT 1
    """
    found = read(database, lambda time: time, sql, **_parameters(wanted, stretch), slack=_SLACK)
    return next(iter(found), None)


def _in_order(wanted: Filter, stretch: Stretch, limit: int) -> str:
    sign, direction = (">", "ASC") if stretch.newer else ("<", "DESC")
    beyond = f"(%(time)s IS NULL OR (sent_at, id) {sign} (%(time)s, %(id)s::uuid))"
    done = f"{wanted.where(['done'])} AND (%(floor)s IS NULL OR changed_at >= %(floor)s)"
    order = f"ORDER BY sent_at {direction}, id {direction} LIMIT {limit}"
    branches = " UNION ALL ".join(
        f"(SELECT sent_at, id FROM dramatiq.job WHERE {condition} AND {beyond} {order})"
        for condition in (done, *wanted.conditions(_NOT_DONE))
    )
    return f"SELECT * FROM ({branches}) AS job {order}"


def _parameters(wanted: Filter, stretch: Stretch) -> dict[str, object]:
    start = stretch.start
    return vars(wanted) | {"time": start and start.sent_at, "id": start and start.id}


def _patterns(text: str) -> dict[str, str]:
    """Return patterns that match a text however JSON has escaped it, by using only its letters and digits."""
    spellings = [{letter, letter.lower(), letter.upper()[0]} for letter in text if not letter.isascii()]
    either = ("|".join(f"{one}|{re.escape(json.dumps(one)[1:-1])}" for one in ways) for ways in spellings[:8])
    return {
        "ascii": ascii_like_pattern(text),
        "other": ".*".join(f"({ways})" for ways in either) + '|^."base64"' * bool(spellings),
    }
