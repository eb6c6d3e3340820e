"""Writing the audit record. An action's own statement records it, so the two commit together."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence

from mainline_jobs.operators import current_operator
from mainline_jobs.store.callers import Query
from mainline_jobs.store.connection import Connection, Row
from mainline_jobs.store.database import Database


def entry(
    action: str,
    *,
    queue: str | None = None,
    kind: str | None = None,
    tenant: str | None = None,
    job: str | None = None,
    name: str | None = None,
    filter: Mapping[str, object] | None = None,
    value: object = None,
) -> str:
    """Build the argument for `dramatiq.record_action`. Make one for each action, for all of its batches.

    `name` is that of a limit, a schedule, a signal, an event or a step, and `value` is what was set. Erasure
    looks for a tenant only in `tenant` and `name`. Nothing here may come from a job's arguments or a payload.
    """
    operator = current_operator()
    fields = {
        "call": str(uuid.uuid4()),
        "who": operator.who,
        "via": operator.via,
        "repeats": operator.is_program or None,
        "action": action,
        "queue": queue,
        "kind": kind,
        "tenant": tenant,
        "job": job,
        "name": name,
        "filter": _given(filter or {}) or None,
        "value": None if value is None else str(value),
    }
    return json.dumps(_given(fields))


def _given(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def recording(query: Query, entry: str, when: str = "true") -> Query:
    """Wrap `query` so that its statement also records `entry` if it returns a row.

    `when` is a further SQL condition for recording, in which the row's first column is called `answer`.
    """

    def run(sql: str, parameters: Sequence[object]) -> list[Row]:
        record = f"dramatiq.record_action(CASE WHEN {when} THEN %s::text::jsonb END)::text"
        both = f"WITH done (answer) AS MATERIALIZED ({sql}) SELECT done.*, {record} FROM done"
        return [tuple(row)[:-1] for row in query(both, [*parameters, entry])]

    return run


def record(database: Database, entry: str) -> None:
    """Record an action that changes nothing else, such as revealing a job's secrets."""
    database.query("SELECT dramatiq.record_action(%s)", [entry])


def record_send(database: Database, entry: str, send: Callable[[Connection], str]) -> str:
    """Store a job and its audit entry in one transaction, and return the job's id.

    `send` stores the job on the connection that it is given, and returns its message's id. If that send is
    merged into another job, the entry names that job, and its id is returned.
    """
    with database.connect() as connection:
        connection.query("BEGIN")
        [(job,)] = connection.query("SELECT (dramatiq.jobs_for(ARRAY[%s::uuid]))[1]", [send(connection)])
        named = "%s::jsonb || jsonb_build_object('job', %s::text)"
        connection.query(f"SELECT dramatiq.record_action({named}); COMMIT", (entry, job))
    return str(job)


def tenant_of_schedule(database: Database, name: str) -> str | None:
    rows = database.query("SELECT tenant FROM dramatiq.stored_schedule WHERE name = %s", [name])
    return rows[0][0] if rows else None
