"""Setting, pausing, removing and listing stored schedules.

Each operation is a generator that yields statements and receives their rows. `run` and `arun` drive it, so
the same code works on our connections and on a caller's, blocking or async. The statements follow the rules
in `callers`.
"""

import json
from collections.abc import Generator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from mainline_jobs.errors import OptionError
from mainline_jobs.schedules import Schedule
from mainline_jobs.store import audit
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
    paused: bool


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
    """Create or replace a stored schedule.

    Unless its timing changes, it keeps its next tick, so setting it again loses none. A paused one stays
    paused.
    """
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
            set_at = excluded.set_at, error = NULL,
            held_until = CASE WHEN old.paused_at IS NOT NULL THEN old.held_until END,
            next_tick = CASE
                WHEN old.spec - 'catch_up' = excluded.spec - 'catch_up' THEN old.next_tick
                ELSE excluded.next_tick
            END
        """,
        (name, *template, json.dumps(schedule.spec), schedule.overlap, first.isoformat()),
    )


def set_paused(name: str, paused: bool) -> Statements[bool]:
    """Pause or resume a stored schedule, and return whether that changed anything.

    A paused schedule keeps its next tick, so after the pause a worker handles the missed ticks as it would
    after downtime. The worker cannot tell that they were missed, so for catch_up="none" resuming skips them
    here.
    """
    rows = yield (
        "SELECT tenant, spec::text, date_part('epoch', clock_timestamp()) "
        "FROM dramatiq.stored_schedule WHERE name = %s::text",
        (name,),
    )
    if not rows:
        raise OptionError(
            f"there is no stored schedule {name!r}. `mainline-jobs schedules` lists them; "
            "a declared one is paused with its kind."
        )
    [(tenant, spec, now)] = rows
    skip_to = None
    if not paused and (schedule := Schedule(**json.loads(spec))).catch_up == "none":
        skip_to = schedule.after(datetime.fromtimestamp(now, UTC)).isoformat()
    sql = """
        WITH changed AS (
            UPDATE dramatiq.stored_schedule
            SET paused_at = CASE WHEN pausing THEN clock_timestamp() END, error = NULL,
                held_until = CASE WHEN pausing THEN 'infinity'::timestamptz END,
                next_tick = greatest(next_tick, CASE WHEN spec = seen THEN skip_to END)
            FROM (VALUES (%s::boolean, %s::text::jsonb, %s::text::timestamptz))
                AS given (pausing, seen, skip_to)
            WHERE name = %s::text AND (paused_at IS NULL) = pausing RETURNING 1
        )
        SELECT dramatiq.record_action(%s::text::jsonb)::text FROM changed
    """
    entry = audit.entry("pause schedule" if paused else "resume schedule", name=name, tenant=tenant)
    return bool((yield sql, (paused, spec, skip_to, name, entry)))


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
            date_part('epoch', last_tick), last_job::text, error, paused_at IS NOT NULL
        FROM dramatiq.stored_schedule
        WHERE name > %s::text {"".join(f" AND {condition}" for condition in chosen)}
        ORDER BY name LIMIT {_PAGE}
    """
    found: list[StoredRow] = []
    while True:
        rows = yield sql, (found[-1].name if found else "", *chosen.values())
        for name, its_kind, owner, message, spec, overlap, next_tick, last_tick, *rest in rows:
            ticks = (
                datetime.fromtimestamp(next_tick, UTC),
                last_tick and datetime.fromtimestamp(last_tick, UTC),
            )
            found.append(StoredRow(name, its_kind, owner, message, json.loads(spec), overlap, *ticks, *rest))
        if len(rows) < _PAGE:
            return found
