"""A job's steps, signals and progress. Statements that take a `Query` also run on a caller's connection."""

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from mainline_jobs.model import NewJob
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.sending import Statement, to_json

Sort = Literal["run", "sleep", "wait_for", "call"]

# Not as ASCII: a database in another encoding refuses an escape for what it would take as it is.
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_CALL_TIMEOUT = 300.0


class StepKey(NamedTuple):
    sort: Sort
    name: str
    occurrence: int


class StepState(NamedTuple):
    ending: str | None  # None while the job waits in it.
    value: str | None = None
    remaining: float | None = None  # Seconds until it is due.


class Fence(NamedTuple):
    job: str
    claim: int


class StepRecord(NamedTuple):
    """A step that has run."""

    job: str
    claim: int
    name: str
    occurrence: int
    seconds: float
    value: str


class ProgressReport(NamedTuple):
    job: str
    claim: int
    number: int
    done: float
    total: float | None
    note: str | None


class ChildEnding(NamedTuple):
    id: str
    kind: str
    ending: str
    result: str | None
    error_type: str | None
    error: str | None


def is_fenced_out(error: Exception, fence: Fence) -> bool:
    """By its text, which is all that the drivers' errors have in common."""
    texts = [text for text in error.args if isinstance(text, str)]
    return any(f"this claim no longer owns job {fence.job}" in text for text in texts)


def load(database: Database, job: str) -> dict[StepKey, StepState]:
    sql = "SELECT sort, name, occurrence, ending, value::text FROM dramatiq.step WHERE job = %s"
    return {
        StepKey(sort, name, occurrence): StepState(ending, value)
        for sort, name, occurrence, ending, value in database.query(sql, [job])
    }


def record_many(connection: Connection, records: Sequence[StepRecord]) -> list[int]:
    """Returns the places of those whose claim is late."""
    jobs, claims, names, occurrences, seconds, values = zip(*records, strict=True)
    [(late,)] = connection.query(
        "SELECT dramatiq.record_steps(%s,%s,%s,%s,%s,%s)",
        (
            _array(jobs),
            _array(claims),
            "\x1e".join(names),
            _array(occurrences),
            _array(seconds),
            "\x1e".join(values),
        ),
    )
    return list(late)


def _array(items: Iterable[object]) -> str:
    """As a literal: psycopg2 would adapt, and PostgreSQL parse, each item on its own."""
    return "{" + ",".join(map(str, items)) + "}"


def record_one(record: StepRecord, *, in_transaction: bool) -> Statement:
    """Its row has the value that was stored already, if one was, and the transaction's id."""
    return (
        "SELECT dramatiq.record_step("
        "%s::text::uuid, %s::bigint, %s::text, %s::integer, %s::float8, %s::text::json, %s::boolean), "
        "pg_current_xact_id()::text",
        (*record, in_transaction),
    )


def begin(fence: Fence, name: str, latest: int | None) -> Statement:
    """Its row has the transaction's id and, if `latest` was rolled back, the stored occurrences as JSON."""
    return (
        "SELECT pg_current_xact_id()::text, "
        "dramatiq.begin_step(%s::text::uuid, %s::bigint, %s::text, %s::integer)",
        (*fence, name, latest),
    )


def refuse(name: str) -> Statement:
    """It fails, and so does its transaction."""
    return "SELECT dramatiq.refuse_step(%s::text)", (name,)


def signal(id: str, job: str, name: str, payload: str) -> Statement:
    """Its row has 'sent', 'unknown', or the state of a job that has finished."""
    return (
        "SELECT dramatiq.send_signal(%s::text::uuid, %s::text::uuid, %s::text, %s::text::json)",
        (id, job, name, payload),
    )


def wait(
    database: Database, fence: Fence, key: StepKey, seconds: float | None, until: str | None
) -> StepState:
    sql = "SELECT * FROM dramatiq.await_step(%s, %s, %s, %s, %s, %s, %s)"
    [row] = database.query(sql, (*fence, *key, seconds, until))
    return StepState(*row)


def begin_call(database: Database, fence: Fence, key: StepKey, children: Iterable[NewJob]) -> None:
    arguments = (*fence, key.name, key.occurrence, to_json(children))
    database.query("SELECT dramatiq.begin_call(%s, %s, %s, %s, %s)", arguments, _CALL_TIMEOUT)


def end_call(database: Database, fence: Fence, key: StepKey, *, afresh: bool) -> bool:
    arguments = (*fence, key.name, key.occurrence, afresh)
    [(ended,)] = database.query("SELECT dramatiq.end_call(%s, %s, %s, %s, %s)", arguments, _CALL_TIMEOUT)
    return bool(ended)


def child_endings(database: Database, job: str, key: StepKey) -> list[ChildEnding]:
    sql = """
        SELECT child::text, kind, ending, result::text, error_type, error FROM dramatiq.called
        WHERE (job, name, occurrence) = (%s, %s, %s) ORDER BY position
    """
    return list(map(ChildEnding._make, database.query(sql, (job, key.name, key.occurrence))))


def record_progress(connection: Connection, reports: Iterable[ProgressReport]) -> None:
    connection.query("SELECT dramatiq.record_progress(%s)", [_dump([one._asdict() for one in reports])])
