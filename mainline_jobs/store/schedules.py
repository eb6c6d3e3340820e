"""Setting, removing and listing stored schedules.

Each is a generator of statements that is sent their rows, so that it runs alike on our connections and on
a caller's, blocking or not. The statements keep to the rules in `callers`.
"""

import json
from collections.abc import Generator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from mainline_jobs.schedules import Schedule
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Row

T = TypeVar("T")
Statements = Generator[tuple[str, Sequence[object]], list[Row], T]

_PAGE = 1000


class Template(NamedTuple):
    """What each tick sends."""

    kind: str
    pinned_queue: str | None
    tenant: str | None
    message: str


class StoredRow(NamedTuple):
    name: str
    kind: str
    tenant: str | None
    message: str
    spec: dict[str, Any]
    overlap: bool
    next_tick: datetime
    last_tick: datetime | None
    last_job: str | None
    error: str | None


def run(statements: Statements[T], query: Query) -> T:
    try:
        statement = next(statements)
        while True:
            statement = statements.send(query(*statement))
    except StopIteration as end:
        result: T = end.value
        return result


async def arun(statements: Statements[T], query: AsyncQuery) -> T:
    try:
        statement = next(statements)
        while True:
            statement = statements.send(await query(*statement))
    except StopIteration as end:
        result: T = end.value
        return result


def put(name: str, template: Template, schedule: Schedule) -> Statements[None]:
    """Only a change of timing starts a schedule afresh, so setting it again loses no tick."""
    [(now,)] = yield "SELECT date_part('epoch', clock_timestamp())", ()
    first = schedule.after(datetime.fromtimestamp(now, UTC))
    yield (
        """
        INSERT INTO dramatiq.stored_schedule AS old
            (name, kind, queue_name, tenant, message, spec, overlap, next_tick)
        VALUES (
            %s::text, %s::text, %s::text, %s::text, %s::text, %s::text::jsonb, %s::boolean,
            %s::text::timestamptz
        )
        ON CONFLICT (name) DO UPDATE
        SET kind = excluded.kind, queue_name = excluded.queue_name, tenant = excluded.tenant,
            message = excluded.message, spec = excluded.spec, overlap = excluded.overlap,
            set_at = excluded.set_at, held_until = NULL, error = NULL,
            next_tick = CASE
                WHEN old.spec - 'catch_up' = excluded.spec - 'catch_up' THEN old.next_tick
                ELSE excluded.next_tick
            END
        """,
        (name, *template, json.dumps(schedule.spec), schedule.overlap, first.isoformat()),
    )


def delete(name: str) -> Statements[bool]:
    return bool((yield "DELETE FROM dramatiq.stored_schedule WHERE name = %s::text RETURNING 1", (name,)))


def select(kind: str | None, tenant: str | None) -> Statements[list[StoredRow]]:
    conditions = {
        "kind = ANY ((SELECT dramatiq.names_of(%s::text))::text[])": kind,
        "tenant = %s::text": tenant,
    }
    chosen = {condition: value for condition, value in conditions.items() if value is not None}
    sql = f"""
        SELECT name, kind, tenant, message, spec::text, overlap, date_part('epoch', next_tick),
            date_part('epoch', last_tick), last_job::text, error
        FROM dramatiq.stored_schedule
        WHERE name > %s::text {"".join(f" AND {condition}" for condition in chosen)}
        ORDER BY name LIMIT {_PAGE}
    """
    found: list[StoredRow] = []
    while True:
        rows = yield sql, (found[-1].name if found else "", *chosen.values())
        for name, its_kind, owner, message, spec, overlap, next_tick, last_tick, last_job, error in rows:
            ticks = (
                datetime.fromtimestamp(next_tick, UTC),
                last_tick and datetime.fromtimestamp(last_tick, UTC),
            )
            found.append(
                StoredRow(name, its_kind, owner, message, json.loads(spec), overlap, *ticks, last_job, error)
            )
        if len(rows) < _PAGE:
            return found
