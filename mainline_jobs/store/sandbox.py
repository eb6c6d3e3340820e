"""The test sandbox's queries: emptying its database, reading its jobs, and skipping ahead in time."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.kinds import Kind
from mainline_jobs.limits import Rule
from mainline_jobs.store import address, schema
from mainline_jobs.store.callers import AsyncQuery, CallerConnection
from mainline_jobs.store.connection import Connection, Row
from mainline_jobs.store.database import Database
from mainline_jobs.store.ticks import DueSchedule

# A test database is marked by a comment on the schema that starts with this. Nothing is deleted from a
# database without the mark.
_MARK = "Emptied by each test of Mainline Jobs: "
_COMMENT = "SELECT obj_description(to_regnamespace('dramatiq'), 'pg_namespace')"


@contextmanager
def redirected(database: Database, url: str) -> Iterator[None]:
    """Point `database` at `url` for a while. It is changed in place, since the broker's parts all refer to
    it.
    """
    parameters = address.resolve(url)
    before = vars(database).get("parameters")
    database.close()
    database.parameters = parameters
    try:
        yield
    finally:
        database.close()
        del database.parameters
        if before is not None:
            database.parameters = before


def mark_of(connection: Connection | CallerConnection) -> str | None:
    """The mark that is unique to this test database, or None if it is not one."""
    [(comment,)] = connection.query(_COMMENT, ())
    return comment if comment and comment.startswith(_MARK) else None


async def has_mark(query: AsyncQuery, mark: str) -> bool:
    [(comment,)] = await query(_COMMENT, ())
    return bool(comment == mark)


def take(database: Database, *, disposable: bool = False) -> str:
    """Migrate, mark and empty a database for a test, and return its mark.

    One that is in use is refused, unless it is `disposable`, which means that a test runner made it.
    """
    mark = database.retrying(mark_of)
    if mark is None and not disposable and _in_use(database):
        raise ConfigurationError(
            "this database holds jobs or has had workers, and tests would delete its jobs. "
            "Give them a database of their own."
        )
    schema.migrate(database)
    if mark is None:
        database.query("COMMENT ON SCHEMA dramatiq IS %s", [mark := _MARK + uuid.uuid4().hex])
    # Delete the jobs first, since that may add rows to `changed_key`. On tables this small, DELETE is faster
    # than TRUNCATE.
    tables = sorted(_tables(database) - {"migration", "schema_state"}, key=lambda table: table != "queue")
    database.query("; ".join(f"DELETE FROM dramatiq.{table}" for table in tables))
    return mark


def _tables(database: Database) -> set[str]:
    rows = database.query("SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = 'dramatiq'")
    return {name for (name,) in rows}


def _in_use(database: Database) -> bool:
    tables = _tables(database) & {"queue", "worker", "declared_queue"}
    return any(database.query(f"SELECT 1 FROM dramatiq.{table} LIMIT 1") for table in tables)


def jobs(database: Database) -> list[Row]:
    """Every job, after merging the sends that share a unique key or a batch, as a worker would."""
    return database.query(
        """
        SELECT dramatiq.fold_jobs(array_agg(message_id), 'operator') FROM dramatiq.queue
        WHERE unique_key IS NOT NULL;
        SELECT message::text, id::text, kind, queue, tenant, state, attempt, priority, scheduled_at,
            greatest(run_at - clock_timestamp(), '0')
        FROM dramatiq.job ORDER BY sent_at, scheduled_at, id
        """
    )


def release(connection: Connection, queues: Sequence[str]) -> bool:
    """Make a batch of each queue's due jobs ready. Returns whether there may be more."""
    [(more,)] = connection.query(
        """
        SELECT dramatiq.announce_events();
        UPDATE dramatiq.changed_key SET due = now() WHERE due > now();
        UPDATE dramatiq.dependency SET noted_at = now() WHERE status = 'check' AND noted_at > now();
        SELECT min(again) <= 0 FROM unnest(%s::text[]) AS name, dramatiq.release_held(name, '-infinity')
        """,
        [list(queues)],
    )
    return bool(more)


def next_wait(
    connection: Connection, queues: Sequence[str], rates: Mapping[str, Sequence[Rule]]
) -> timedelta:
    """How long until time alone may free a job of these kinds, each given with its limits."""
    [(seconds,)] = connection.query(
        """
        SELECT least(
            (
                SELECT date_part('epoch', min(run_at) - clock_timestamp()) FROM dramatiq.queue
                WHERE hold = 'time' AND %(rates)s::jsonb ? kind
            ), (
                SELECT date_part('epoch', min(until) - clock_timestamp()) FROM dramatiq.pause
            ), (
                SELECT min(wait) FROM (
                    SELECT DISTINCT ON (queue_name, kind, priority, tenant) kind, tenant, cost
                    FROM dramatiq.queue
                    WHERE state = 'queued' AND hold IS NULL AND %(rates)s::jsonb -> kind <> '[]'
                        AND queue_name = ANY (%(queues)s)
                    ORDER BY queue_name, kind, priority, tenant, run_at
                ) AS first, dramatiq.rules_of(kind, coalesce(tenant, ''), %(rates)s),
                    dramatiq.rate_wait(subject, count, period, coalesce(cost, 1))
            )
        )
        """,
        {"rates": json.dumps(rates), "queues": list(queues)},
    )
    return timedelta.max if seconds is None else timedelta(seconds=max(seconds, 1e-6))


def drop_margins(connection: Connection) -> None:
    """Remove the margins that limits allow for late workers and calls, which would make test runs differ."""
    connection.query(
        """
        UPDATE dramatiq.limit_state SET line = '{}' WHERE line <> '{}';
        UPDATE dramatiq.rate_start SET started_at = clock_timestamp() WHERE started_at > clock_timestamp()
        """
    )


def skip(connection: Connection, span: timedelta) -> None:
    """Skip ahead by `span`. The database's clock cannot be set, so this moves every stored deadline back."""
    connection.query(
        """
        SELECT dramatiq.reschedule_jobs(array_agg(message_id), array_agg(run_at - %(span)s::interval))
        FROM dramatiq.queue WHERE state = 'queued';
        UPDATE dramatiq.step SET due_at = due_at - %(span)s::interval WHERE ending IS NULL;
        UPDATE dramatiq.signal SET sent_at = sent_at - %(span)s::interval WHERE NOT taken;
        UPDATE dramatiq.event SET set_at = set_at - %(span)s::interval;
        UPDATE dramatiq.paused SET until = until - %(span)s::interval WHERE until IS NOT NULL;
        UPDATE dramatiq.rate_start SET started_at = started_at - %(span)s::interval
        """,
        # In seconds: a day of an interval is not always 24 hours.
        {"span": f"{span.total_seconds():f} seconds"},
    )


class ScheduleState(NamedTuple):
    schedule: DueSchedule
    tick_waits: bool  # Whether a tick is waiting for the schedule's previous job to end.
    paused: bool


def schedules(connection: Connection, kinds: Mapping[str, Kind]) -> list[ScheduleState]:
    """These kinds' schedules, declared and stored."""
    declared = [
        {
            "kind": k.name,
            "queue_name": k.actor.queue_name,
            "spec": k.schedule.spec,
            "overlap": k.schedule.overlap,
        }
        for name, k in kinds.items()
        if k.schedule and name == k.name
    ]
    rows = connection.query(
        """
        INSERT INTO dramatiq.schedule (kind, queue_name, spec, overlap, next_tick)
        SELECT kind, queue_name, spec, overlap, now()
        FROM json_populate_recordset(NULL::dramatiq.schedule, %s)
        ON CONFLICT (kind) DO UPDATE SET spec = excluded.spec, overlap = excluded.overlap;
        SELECT name, kind, spec, overlap, next_tick, set_at::text, message,
            held_until IS NOT NULL AND paused_at IS NULL, paused_at IS NOT NULL
        FROM dramatiq.timetable WHERE kind = ANY (%s) ORDER BY stored, name
        """,
        (json.dumps(declared), list(kinds)),
    )
    return [ScheduleState(DueSchedule(*row), tick_waits, paused) for *row, tick_waits, paused in rows]


def set_next_tick(connection: Connection, schedule: DueSchedule, tick: datetime) -> DueSchedule:
    table, key = ("stored_schedule", "name") if schedule.set_at else ("schedule", "kind")
    connection.query(f"UPDATE dramatiq.{table} SET next_tick = %s WHERE {key} = %s", (tick, schedule.name))
    return schedule._replace(next_tick=tick)


def make_due(connection: Connection, ids: Sequence[str]) -> None:
    connection.query(
        """
        SELECT dramatiq.reschedule_jobs(array_agg(id), array_agg(clock_timestamp()))
        FROM unnest(%s::uuid[]) AS id
        """,
        [list(ids)],
    )
