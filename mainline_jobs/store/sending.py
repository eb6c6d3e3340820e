"""Writing new jobs, on one of our connections or in a caller's transaction."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.model import NewJob
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Connection, Row

Statement = tuple[str, tuple[object, ...]]

# How many seconds a send waits for a reply. Together with the wait for a pooled connection, a send to a dead
# database fails within 10 s.
TIMEOUT = 4.0
LOCK_TIMEOUT = "55P03"  # The SQLSTATE.
# Arrays are passed as text, because some drivers would demand a Python list for an array parameter.
_LISTS = "%s::text::uuid[], %s::text, %s::text, %s::text::integer[], %s::text"
_ONE = "%s::text::uuid, %s::text, %s::text, %s::integer, %s::text::json"
FIND = "SELECT message::text FROM dramatiq.job_with_key(%s::text, %s::text)"


def as_json(jobs: Iterable[NewJob]) -> list[dict[str, object]]:
    return [
        {"id": job.id, "queue": job.queue, "kind": job.kind, "priority": job.priority, "message": job.message}
        | (
            {name: value for name, value in zip(job.options._fields, job.options, strict=True) if value}
            if job.options
            else {}
        )
        for job in jobs
    ]


def to_json(jobs: Iterable[NewJob]) -> str:
    # Non-ASCII text is not escaped. A database that is not in UTF-8 may refuse the escape for a character
    # that it accepts as it is.
    return json.dumps(as_json(jobs), ensure_ascii=False)


def _statement(
    jobs: Sequence[NewJob], since_first_try: float, *, alone: bool, notify: bool | None = None
) -> Statement:
    """Build the statement that stores the jobs. send.sql describes `notify`.

    `since_first_try` comes from `UnconfirmedSends`. `alone` says that the statement is a whole transaction.
    """
    if len(jobs) == 1 and not (job := jobs[0]).options:
        return f"CALL dramatiq.send_one({_ONE}, %s::float8, %s::boolean)", (*job[:5], since_first_try, notify)
    if lists := _as_lists(jobs):
        return f"CALL dramatiq.enqueue_plain({_LISTS}, %s::float8, %s::boolean)", (
            *lists,
            since_first_try,
            notify,
        )
    sql = (
        "SELECT id::text, message FROM dramatiq.enqueue(%s::text::json, %s::float8, %s::boolean, %s::boolean)"
    )
    return sql, (to_json(jobs), since_first_try, notify, alone)


def _as_lists(jobs: Sequence[NewJob]) -> tuple[str, ...] | None:
    """The jobs as parallel lists, which are faster than JSON. Returns None if any job has options."""
    ids, queues, kinds, priorities, messages, options = zip(*jobs, strict=True)
    if any(options):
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


def send_one(connection: Connection, job: NewJob, since_first_try: float, notify: bool) -> list[str]:
    if job.options:
        return _matches(
            connection.query(*_statement([job], since_first_try, alone=True, notify=notify), TIMEOUT)
        )
    # This is the most common send, so it leaves out the casts, which psycopg2 does not need.
    arguments = (*job[:5], since_first_try, notify)
    connection.query("CALL dramatiq.send_one(%s,%s,%s,%s,%s,%s,%s)", arguments, TIMEOUT)
    return []


def send(connection: Connection, jobs: Sequence[NewJob], since_first_try: float) -> list[str]:
    """Write jobs atomically. Returns the waiting job's message for each one that was merged at once."""
    return _matches(connection.query(*_statement(jobs, since_first_try, alone=True), TIMEOUT))


def send_shared(
    connection: Connection, jobs: Sequence[NewJob], since_first_try: float
) -> dict[str, str] | None:
    """Like `send`, with the matches by job id. If a job meets a lock, it stores none and returns None."""
    sql, arguments = _statement(jobs, since_first_try, alone=True, notify=True)
    # The lock timeout is reset at the end, so that it applies neither to the commit nor to the rest of a
    # test's transaction.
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


def send_chunks(
    connection: Connection, chunks: Iterable[Sequence[NewJob]], since_first_try: Callable[[], float]
) -> None:
    """After `begin`, write the chunks and commit, building each while the database takes the last."""
    for n, jobs in enumerate(chunks):
        statement = _statement(jobs, since_first_try(), alone=False)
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
