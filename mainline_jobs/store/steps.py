"""The queries for a job's steps, signals, events and progress.

A function that returns a `Statement` only builds it, so that it can also run on the app's own connection.
"""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, cast

from mainline_jobs.model import NewJob
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.sending import Statement, to_json

Sort = Literal[
    "run", "sleep", "wait_for", "wait_for_any", "wait_for_event", "call", "timer", "backoff", "cancel"
]
StepEnding = Literal["done", "failed", "timeout", "cancelled", "abandoned", "rolled_back"]
TransactionStatus = Literal["in progress", "committed", "aborted", "ours"]

# Non-ASCII text is not escaped, because a database that is not UTF-8 rejects some escapes for characters that
# it accepts unescaped.
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_CALL_TIMEOUT = 300.0


class StepKey(NamedTuple):
    """Identifies a step in its job. `occurrence` counts the steps of that sort and name, from 1."""

    sort: Sort
    name: str
    occurrence: int


class StoredStep(NamedTuple):
    """A step's row. `began`, `position` and `inputs` are None in rows that schema version 2 stored.

    One counter for each job numbers its steps' beginnings (`began`) and endings (`position`), so that a
    replay can repeat their order. `inputs` is the text of the call's `Digests`.
    """

    ending: StepEnding | None  # None while the job waits in it.
    value: str | None = None
    position: int | None = None
    began: int | None = None
    inputs: str | None = None
    error: str | None = None
    tries: int | None = None
    seconds: float = 0.0  # How long it took, or has taken so far.
    children: Sequence["ChildEnding"] = ()


class Fence(NamedTuple):
    """A job and the claim that runs it. The database rejects a write once that claim has lost the job."""

    job: str
    claim: int


class StepRecord(NamedTuple):
    """A step whose function has returned."""

    job: str
    claim: int
    name: str
    occurrence: int
    seconds: float
    value: str
    began: int
    position: int
    inputs: str


class EndingRecord(NamedTuple):
    """A step that ended without a value to keep. It is stored only when the job reaches another step."""

    sort: Sort
    name: str
    occurrence: int
    began: int
    position: int
    inputs: str | None
    ending: StepEnding
    seconds: float
    value: str | None = None
    error: str | None = None


class FailureRecord(NamedTuple):
    """One failure of a step, for operators to read."""

    name: str
    occurrence: int
    number: int
    error_type: str
    error: str
    traceback: str


class WaitRequest(NamedTuple):
    """One wait, as the SQL type `dramatiq.step_wait`."""

    sort: Sort
    name: str
    occurrence: int
    began: int
    seconds: float | None = None
    until: str | None = None
    inputs: str | None = None
    signals: Sequence[str] | None = None
    tries: int | None = None
    # For a call: check its failed children again, since an operator may have retried them.
    afresh: bool = False


class WaitState(NamedTuple):
    place: int  # Its index in the list of requests.
    ending: StepEnding | None
    value: str | None
    position: int | None
    remaining: float | None  # Seconds until it is due.
    trace: str | None  # The trace context of the signal or event that ended it.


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


def is_fenced_out(error: BaseException, fence: Fence) -> bool:
    """Whether the claim has lost its job. This reads the text, which is all that drivers' errors share."""
    texts = [text for text in error.args if isinstance(text, str)]
    return any(f"this claim no longer owns job {fence.job}" in text for text in texts)


def lacks_job(error: BaseException, fence: Fence) -> bool:
    """Whether the claim was refused by a database that does not have the job at all."""
    return any(f"{fence.job}, which is not here" in text for text in error.args if isinstance(text, str))


def is_forced_rollback(error: BaseException) -> bool:
    """Whether this error is from a commit that `forbid_commit` made fail."""
    return "was rolled back in an earlier run" in str(error)


def load(database: Database, job: str) -> tuple[dict[StepKey, StoredStep], bool]:
    """Return a job's steps in the order in which they ended, and whether the job has been cancelled."""
    sql = """
        SELECT cancelling, sort, name, occurrence, ending, value::text, position, began, inputs, error::text,
            tries, coalesce(date_part('epoch', coalesce(ended_at, now()) - step.started_at), 0)
        FROM dramatiq.queue LEFT JOIN dramatiq.step ON job = message_id
        WHERE message_id = %s ORDER BY ended_at
    """
    rows = database.query(sql, [job])
    stored = {StepKey(*row[1:4]): StoredStep(*row[4:]) for row in rows if row[1]}
    if any(key.sort == "call" and step.ending for key, step in stored.items()):
        for key, children in child_endings(database, job).items():
            stored[key] = stored[key]._replace(children=children)
    return stored, bool(rows and rows[0][0])


def record_many(connection: Connection, records: Sequence[StepRecord]) -> list[int]:
    """Store many jobs' steps. Returns the indexes of the records whose claim has lost its job."""
    jobs, claims, names, occurrences, seconds, values, began, positions, inputs = zip(*records, strict=True)
    [(late,)] = connection.call(
        "record_steps",
        (
            _array(jobs, "%s"),
            _array(claims, "%d"),
            "\x1e".join(names),
            _array(occurrences, "%d"),
            _array(seconds, "%f"),
            "\x1e".join(values),
            _array(began, "%d"),
            _array(positions, "%d"),
            "\x1e".join(inputs),
        ),
    )
    return list(late)


def _array(items: tuple[object, ...], form: str) -> str:
    """Build an array literal. With a list, psycopg2 would adapt and PostgreSQL parse each item apart."""
    return "{" + ",".join([form] * len(items)) % items + "}"


def _records(records: Iterable[EndingRecord | FailureRecord | WaitRequest | ProgressReport]) -> str:
    return _dump([record._asdict() for record in records])


def record_one(record: StepRecord, transaction: str | None = None) -> Statement:
    """Store one step. Given a `transaction` id, it stores and returns nothing in any other transaction."""
    return (
        "SELECT dramatiq.record_step(%s::text::uuid, %s::bigint, %s::text, %s::integer, %s::float8, "
        "%s::text::json, %s::boolean, %s::bigint, %s::bigint, %s::text) "
        "WHERE coalesce(%s::text = pg_current_xact_id()::text, true)",
        (*record[:6], transaction is not None, *record[6:], transaction),
    )


def record_endings(
    database: Database,
    fence: Fence,
    endings: Iterable[EndingRecord],
    failures: Iterable[FailureRecord],
    delivered: bool,
) -> None:
    """Store pending endings and failures. `delivered` says that the job has been given its Cancelled."""
    arguments = (*fence, _records(endings), _records(failures), delivered)
    database.query("SELECT dramatiq.record_endings(%s, %s, %s, %s, %s)", arguments, _CALL_TIMEOUT)


def begin(fence: Fence) -> Statement:
    """Check the claim before a step runs in the app's transaction. The row has the transaction's id."""
    return (
        "SELECT pg_current_xact_id()::text, dramatiq.begin_step(%s::text::uuid, %s::bigint, '', NULL)",
        fence,
    )


def missing(records: Sequence[StepRecord]) -> Statement:
    """Select the indexes of the records that are not in the database. All must be of one job."""
    return (
        """
        SELECT ordinality - 1 FROM json_array_elements(%s::text::json) WITH ORDINALITY AS wanted (key)
        WHERE (
            SELECT true FROM dramatiq.step WHERE job = %s::text::uuid AND sort = 'run'
                AND name = key ->> 0 AND occurrence = (key ->> 1)::integer
        ) IS NULL
        """,
        (_dump([(record.name, record.occurrence) for record in records]), records[0].job),
    )


def transaction_status(database: Database, id: str) -> TransactionStatus:
    """What became of a transaction. It is "ours" if we are inside it, on a test's own connection."""
    sql = """
        SELECT CASE WHEN id = pg_current_xact_id_if_assigned() THEN 'ours' ELSE pg_xact_status(id) END
        FROM CAST(%s AS xid8) AS id
    """
    [(status,)] = database.query(sql, [id])
    return cast(TransactionStatus, status)


def forbid_commit(name: str) -> Statement:
    """Make the transaction's commit fail. A rollback to an earlier savepoint undoes this too."""
    return "INSERT INTO dramatiq.must_roll_back VALUES (%s::text)", (name,)


def signal(
    id: str, job: str, name: str, payload: str, trace: str | None, for_wait: datetime | None = None
) -> Statement:
    """Its row has 'sent', 'unknown', or the state of a job that has finished."""
    return (
        "SELECT dramatiq.send_signal(%s::text::uuid, %s::text::uuid, %s::text, %s::text::json, "
        "%s::text::json, %s::text::timestamptz)",
        (id, job, name, payload, trace, for_wait.isoformat() if for_wait else None),
    )


def set_event(name: str, payload: str, trace: str | None, tenant: str | None) -> Statement:
    """Its row has whether the event is new."""
    sql = "SELECT dramatiq.set_event(%s::text, %s::text::json, %s::text::json, %s::text)"
    return sql, (name, payload, trace, tenant)


def wait(
    database: Database, fence: Fence, waits: Sequence[WaitRequest], next_position: int | None
) -> list[WaitState]:
    """Begin any of these waits that are new, and return their states.

    Waits that end are numbered from `next_position`. Once one has ended, others may be left out of the
    result. With a position, `waits` must be all that the run waits for, and the job's other waits stop waking
    it. Without one, its other waits are left alone.
    """
    sql = "SELECT * FROM dramatiq.await_steps(%s, %s, %s, %s)"
    rows = database.query(sql, (*fence, _records(waits), next_position), _CALL_TIMEOUT)
    return list(map(WaitState._make, rows))


def begin_call(
    database: Database,
    fence: Fence,
    key: StepKey,
    children: Iterable[NewJob],
    began: int,
    inputs: str,
    cleanup: bool,
) -> None:
    arguments = (*fence, key.name, key.occurrence, to_json(children), began, inputs, cleanup)
    database.query("SELECT dramatiq.begin_call(%s, %s, %s, %s, %s, %s, %s, %s)", arguments, _CALL_TIMEOUT)


def child_endings(
    database: Database, job: str, only: StepKey | None = None
) -> dict[StepKey, list[ChildEnding]]:
    """How the children of each of a job's calls ended, or with `only`, those of one call."""
    sql = f"""
        SELECT name, occurrence, child::text, kind, ending, result::text, error_type, error
        FROM dramatiq.called WHERE job = %s {"AND (name, occurrence) = (%s, %s)" if only else ""}
        ORDER BY name, occurrence, position
    """
    found: dict[StepKey, list[ChildEnding]] = {}
    for name, occurrence, *child in database.query(sql, (job, *(only or ())[1:])):
        found.setdefault(StepKey("call", name, occurrence), []).append(ChildEnding(*child))
    return found


def record_progress(connection: Connection, reports: Iterable[ProgressReport]) -> None:
    connection.query("SELECT dramatiq.record_progress(%s)", [_records(reports)])
