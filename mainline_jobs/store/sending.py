"""Writing new jobs, on one of our connections or in a caller's transaction."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mainline_jobs.model import NewJob
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Connection, Row

Statement = tuple[str, tuple[object, ...]]

# The longest silence in a send. With the pool's patience, a send to a dead database fails within 10 s.
TIMEOUT = 4.0
# Through text, for the drivers that want a list where the parameter is an array.
_LISTS = "%s::text::uuid[], %s::text, %s::text, %s::text::integer[], %s::text"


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


def _statement(jobs: Sequence[NewJob], doubt: float, notify: bool | None = None) -> Statement:
    if lists := _as_lists(jobs):
        return f"SELECT dramatiq.send_plain({_LISTS}, %s::float8)", (*lists, doubt)
    sql = "SELECT message FROM dramatiq.send_jobs(%s::text::json, %s::float8, %s::boolean)"
    return sql, (to_json(jobs), doubt, notify)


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
    return [message for (message,) in rows if message]


def send_one(connection: Connection, job: NewJob, doubt: float, notify: bool) -> list[str]:
    if job.terms:
        return _matches(connection.query(*_statement([job], doubt, notify), TIMEOUT))
    arguments = (job.id, job.queue, job.kind, job.priority, job.message, doubt, notify)
    connection.query("CALL dramatiq.send_one(%s,%s,%s,%s,%s,%s,%s)", arguments, TIMEOUT)
    return []


def send(connection: Connection, jobs: Sequence[NewJob], doubt: float) -> list[str]:
    """Write jobs atomically. Returns the waiting job's message for each one that matched a unique key."""
    return _matches(connection.query(*_statement(jobs, doubt), TIMEOUT))


def send_shared(connection: Connection, jobs: Sequence[NewJob], doubt: float) -> dict[str, str] | None:
    """Like `send`, with the matches by job id. If a job meets a lock, it stores none and returns None."""
    lists = _as_lists(jobs)
    call = f"send_plain_shared({_LISTS}, %s)" if lists else "send_shared(%s, %s)"
    arguments = (*(lists or [to_json(jobs)]), doubt)
    matches: dict[Any, str] = dict(connection.query(f"SELECT * FROM dramatiq.{call}", arguments, TIMEOUT))
    return None if None in matches else matches


def begin(connection: Connection) -> None:
    connection.query("BEGIN", timeout=TIMEOUT)


def send_batches(
    connection: Connection, batches: Iterable[Sequence[NewJob]], doubt: Callable[[], float]
) -> None:
    """After `begin`, write the batches and commit, building each while the database takes the last."""
    for n, jobs in enumerate(batches):
        statement = _statement(jobs, doubt())
        if n:
            connection.end_query(timeout=30)
        connection.begin_query(*statement)
    connection.end_query(timeout=30)
    connection.query("COMMIT", timeout=30)


def send_on(query: Query, jobs: Sequence[NewJob]) -> list[str]:
    """Like `send`, in a caller's transaction."""
    return _matches(query(*_statement(jobs, 0.0)))


async def asend_on(query: AsyncQuery, jobs: Sequence[NewJob]) -> list[str]:
    return _matches(await query(*_statement(jobs, 0.0)))
