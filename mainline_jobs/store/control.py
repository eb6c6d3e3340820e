"""Operators' changes to queues, kinds and jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mainline_jobs.store.database import Database

Action = Literal["cancel", "retry", "discard", "move"]
Scope = Literal["queue", "kind"]

# Small enough that a worker never waits long for a row that an operator's change has locked.
BATCH = 1000
# Finding jobs may read all that match, so it is done for many batches at once.
PAGE = 50 * BATCH
_ANNOUNCE = "; SELECT pg_notify('dramatiq.control', '')"


@dataclass(frozen=True)
class Filter:
    ids: Sequence[str] | None = None
    queue: str | None = None
    kind: str | None = None
    state: str | None = None


def change(database: Database, action: Action, jobs: Filter, to_queue: str | None = None) -> int:
    ids = "%(ids)s::uuid[]"
    if jobs.state is not None:  # Again, since a job may have moved on since it was found.
        ids = f"ARRAY(SELECT id FROM dramatiq.job WHERE id = ANY ({ids}) AND state = %(state)s)"
    call = f"SELECT dramatiq.{action}({ids}{', %(to)s' if action == 'move' else ''})"
    return sum(
        database.query(call, {"ids": page[n : n + BATCH], "state": jobs.state, "to": to_queue})[0][0]
        for page in _matching(database, action, jobs)
        for n in range(0, len(page), BATCH)
    )


def _matching(database: Database, action: Action, jobs: Filter) -> Iterator[list[str]]:
    if jobs.ids is not None and jobs == Filter(jobs.ids):
        yield list(jobs.ids)  # As they are, since a parent that is only waited for has no row.
        return
    parameters = vars(jobs) | {
        # Only jobs sent by now, so that a change to a busy queue comes to an end.
        "began": database.query("SELECT clock_timestamp()")[0][0],
        "done_too": action == "discard" and jobs.state in (None, "done"),
        # Retrying a whole queue or kind must not run next week's jobs today.
        "scheduled_too": action != "retry" or jobs.ids is not None or jobs.state is not None,
        "after": None,
        "page": PAGE,
    }
    while True:
        rows = database.query(
            """
            SELECT id::text FROM dramatiq.job AS job
            WHERE (%(ids)s::uuid[] IS NULL OR id = ANY (%(ids)s::uuid[]))
                AND (%(queue)s IS NULL OR queue = %(queue)s)
                AND (%(kind)s IS NULL OR kind = %(kind)s)
                AND (%(state)s IS NULL OR state = %(state)s)
                AND (%(scheduled_too)s OR state <> 'scheduled')
                -- Spelt as the partial indexes are, so that the history is not read.
                AND (%(done_too)s OR stored_state = 'queued' AND hold IS NULL OR hold IS NOT NULL
                    OR stored_state IN ('consumed', 'rejected'))
                AND (%(after)s::uuid IS NULL OR id > %(after)s::uuid)
                AND sent_at <= %(began)s
            ORDER BY job.id LIMIT %(page)s
            """,
            parameters,
            timeout=300,
        )
        yield [id for (id,) in rows]
        if len(rows) < PAGE:
            return
        parameters["after"] = rows[-1][0]


def set_paused(database: Database, scope: Scope, name: str, paused: bool) -> None:
    if paused:
        sql = "INSERT INTO dramatiq.paused (scope, name) VALUES (%s, %s) ON CONFLICT DO NOTHING"
    else:
        sql = "DELETE FROM dramatiq.paused WHERE scope = %s AND name = %s"
    database.query(sql + _ANNOUNCE, (scope, name))


def set_budget(database: Database, queue: str, budget: int | None) -> None:
    if budget is None:
        database.query("DELETE FROM dramatiq.budget_override WHERE queue_name = %s" + _ANNOUNCE, [queue])
    else:
        database.query(
            "INSERT INTO dramatiq.budget_override VALUES (%s, %s) "
            "ON CONFLICT (queue_name) DO UPDATE SET budget = excluded.budget" + _ANNOUNCE,
            (queue, budget),
        )


def declared(database: Database, scope: Scope) -> set[str]:
    """The queues or kinds that workers have published."""
    table = "name FROM dramatiq.declared_queue" if scope == "queue" else "kind FROM dramatiq.route"
    return {name for (name,) in database.query(f"SELECT {table}")}


def in_use(database: Database, scope: Scope, name: str) -> bool:
    """Whether any job, pause or override has this name, declared or not."""
    [(found,)] = database.query(
        f"""
        SELECT EXISTS (SELECT FROM dramatiq.paused WHERE scope = %(scope)s AND name = %(name)s)
            OR %(scope)s = 'queue' AND %(name)s IN (SELECT queue_name FROM dramatiq.budget_override)
            OR EXISTS (SELECT FROM dramatiq.job WHERE {scope} = %(name)s)
        """,
        {"scope": scope, "name": name},
    )
    return bool(found)


def has_unfinished(database: Database, queue: str) -> bool:
    [(found,)] = database.query(
        """
        WITH jobs AS NOT MATERIALIZED (SELECT * FROM dramatiq.queue WHERE queue_name = %(queue)s)
        SELECT EXISTS (SELECT FROM jobs WHERE state = 'queued' AND hold IS NULL)
            OR EXISTS (SELECT FROM jobs WHERE state = 'consumed')
            OR EXISTS (SELECT FROM jobs WHERE hold IN ('time', 'parents', 'key'))
        """,
        {"queue": queue},
    )
    return bool(found)
