"""Writing new jobs, on one of our connections or in a caller's transaction."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.model import NewJob
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Connection, Row

Statement = tuple[str, tuple[object, ...]]

# The longest silence in a send. With the pool's patience, a send to a dead database fails within 10 s.
TIMEOUT = 4.0
LOCK_TIMEOUT = "55P03"  # The SQLSTATE.
# Through text, for the drivers that want a list where the parameter is an array.
_LISTS = "%s::text::uuid[], %s::text, %s::text, %s::text::integer[], %s::text"
FIND = "SELECT message::text FROM dramatiq.job_with_key(%s::text, %s::text)"


def as_json(jobs: Iterable[NewJob]) -> list[dict[str, object]]:
    return [
        {"id": job.id, "queue": job.queue, "kind": job.kind, "priority": job.priority, "message": job.message}
        | (
            {name: term for name, term in zip(job.terms._fields, job.terms, strict=True) if term}
            if job.terms
            else {}
        )
        for job in jobs
    ]


def to_json(jobs: Iterable[NewJob]) -> str:
    # Not as ASCII: a database in another encoding refuses an escape for a key that it would take as it is.
    return json.dumps(as_json(jobs), ensure_ascii=False)


def _statement(jobs: Sequence[NewJob], doubt: float, *, alone: bool, notify: bool | None = None) -> Statement:
    """`alone` says that the statement is a whole transaction. send.sql describes the rest."""
    if lists := _as_lists(jobs):
        return f"CALL dramatiq.enqueue_plain({_LISTS}, %s::float8, %s::boolean)", (*lists, doubt, notify)
    sql = (
        "SELECT id::text, message FROM dramatiq.enqueue(%s::text::json, %s::float8, %s::boolean, %s::boolean)"
    )
    return sql, (to_json(jobs), doubt, notify, alone)


def _as_lists(jobs: Sequence[NewJob]) -> tuple[str, ...] | None:
    """A form that is quicker to write and to read than JSON, if no job has terms."""
    ids, queues, kinds, priorities, messages, terms = zip(*jobs, strict=True)
    if any(terms):
        return None
    return (
        "{" + ",".join(ids) + "}",
        "\x1e".join(_once_if_shared(queues)),
        "\x1e".join(_once_if_shared(kinds)),
        "{" + ",".join(map(str, _once_if_shared(priorities))) + "}",
        "\x1e".join(messages),
    )


def _once_if_shared(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values[:1] if values.count(values[0]) == len(values) else values


def _matches(rows: Iterable[Row]) -> list[str]:
    return [message for _, message in rows]


def send_one(connection: Connection, job: NewJob, doubt: float, notify: bool) -> list[str]:
    if job.terms:
        return _matches(connection.query(*_statement([job], doubt, alone=True, notify=notify), TIMEOUT))
    # Without the casts, which our own driver does not need.
    arguments = (f"{{{job.id}}}", job.queue, job.kind, f"{{{job.priority}}}", job.message, doubt, notify)
    connection.query("CALL dramatiq.enqueue_plain(%s,%s,%s,%s,%s,%s,%s)", arguments, TIMEOUT)
    return []


def send(connection: Connection, jobs: Sequence[NewJob], doubt: float) -> list[str]:
    """Write jobs atomically. Returns the waiting job's message for each one that was merged at once."""
    return _matches(connection.query(*_statement(jobs, doubt, alone=True), TIMEOUT))


def send_shared(connection: Connection, jobs: Sequence[NewJob], doubt: float) -> dict[str, str] | None:
    """Like `send`, with the matches by job id. If a job meets a lock, it stores none and returns None."""
    sql, arguments = _statement(jobs, doubt, alone=True, notify=True)
    # The timeout is reset at the end, since it is not meant for the commit or for a test's transaction.
    reset = "SELECT NULL, set_config('lock_timeout', NULL, true)"
    sql = f"SET LOCAL lock_timeout = '10ms'; {sql}{';' if sql.startswith('CALL') else ' UNION ALL'} {reset}"
    try:
        return {id: message for id, message in connection.query(sql, arguments, TIMEOUT) if id}
    except DatabaseUnavailable as error:
        if error.code != LOCK_TIMEOUT:
            raise
        return None


def begin(connection: Connection) -> None:
    connection.query("BEGIN", timeout=TIMEOUT)


def send_batches(
    connection: Connection, batches: Iterable[Sequence[NewJob]], doubt: Callable[[], float]
) -> None:
    """After `begin`, write the batches and commit, building each while the database takes the last."""
    for n, jobs in enumerate(batches):
        statement = _statement(jobs, doubt(), alone=False)
        if n:
            connection.end_query(timeout=30)
        connection.begin_query(*statement)
    connection.end_query(timeout=30)
    connection.query("COMMIT", timeout=30)


def send_on(query: Query, jobs: Sequence[NewJob]) -> list[str]:
    """Like `send`, in a caller's transaction."""
    return _matches(query(*_statement(jobs, 0.0, alone=False)))


async def asend_on(query: AsyncQuery, jobs: Sequence[NewJob]) -> list[str]:
    return _matches(await query(*_statement(jobs, 0.0, alone=False)))
