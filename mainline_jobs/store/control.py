"""Operators' changes to queues, kinds and jobs."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import Any, Literal

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.model import STATES
from mainline_jobs.store import audit
from mainline_jobs.store.database import Database
from mainline_jobs.store.filter import Filter as Filter
from mainline_jobs.store.sending import LOCK_TIMEOUT

Action = Literal["cancel", "retry", "discard", "move"]
Scope = Literal["queue", "kind", "tenant", "limit"]

# Small enough that a worker never waits long for a row that an operator's change has locked.
BATCH = 1000
# A search may read every matching job, so each search fetches the ids for many batches.
PAGE = 50 * BATCH
# For how many seconds a batch is tried again while one of its jobs stays locked.
_LOCK_PATIENCE = 30.0
_JOBS_FOR = "dramatiq.jobs_for(%(batch)s::uuid[])"  # An id may be that of a send that was merged.
# Appended to a statement that changes a setting, to notify workers. Its one parameter is the audit entry.
_ANNOUNCE = "; SELECT pg_notify('dramatiq.control', ''), dramatiq.record_action(%s)"


def change(
    database: Database, action: Action, jobs: Filter, to_queue: str | None = None, most: int | None = None
) -> int:
    """Apply an action to the matching jobs in batches, or to the first `most`. Returns how many changed."""
    entry = _entry(action, jobs, to_queue)
    if jobs.ids is not None and jobs == Filter(jobs.ids):
        # Pass the ids on without looking them up, since a parent that was never sent has no row.
        ids, pages = _JOBS_FOR, iter([list(jobs.ids)])
    else:
        if jobs.ids is not None:
            jobs = replace(
                jobs,
                ids=change_with_lock_retries(database, f"{_JOBS_FOR}::text[]", {"batch": list(jobs.ids)}),
            )
        states = _states_to_search(action, jobs)
        pages = _matching(database, jobs, jobs.where(states))
        # Do not check `uncommitted` again. Our own batch may update the next batch's jobs, as when it passes
        # them a concurrency key.
        where = replace(jobs, uncommitted=None).where(states)
        # Apply the filter again, since a job may have changed since it was found. With the lock, the second
        # of two concurrent changes sees the first. Discard and move cannot lock here, as they lock edges
        # first.
        lock = "FOR NO KEY UPDATE" if action in ("retry", "cancel") else ""
        ids = f"ARRAY(SELECT id FROM dramatiq.job WHERE id = ANY (%(batch)s::uuid[]) AND {where} {lock})"
    call = f"dramatiq.{action}({ids}{', %(to)s' if action == 'move' else ''}, %(entry)s)"
    given = vars(jobs) | {"to": to_queue, "entry": entry}
    total = 0
    found = islice(chain.from_iterable(pages), most)
    # The first batch runs even if it is empty, so that the action is always audited.
    batch = list(islice(found, BATCH))
    while True:
        total += int(change_with_lock_retries(database, call, given | {"batch": batch}))
        if not (batch := list(islice(found, BATCH))):
            return total


def _entry(action: Action, jobs: Filter, to_queue: str | None) -> str:
    ids = jobs.ids or ()
    return audit.entry(
        action,
        queue=jobs.queue,
        kind=jobs.kind,
        tenant=jobs.tenant,
        job=ids[0] if len(ids) == 1 else None,
        filter={
            "state": jobs.state,
            "error": jobs.error,
            "same_message": jobs.error_as_in and True,
            "named": len(ids) if len(ids) > 1 else None,
        },
        value=to_queue,
    )


def change_with_lock_retries(database: Database, call: str, parameters: Mapping[str, object]) -> Any:
    """Run a SQL call and return its value. After waiting 50 ms for a lock, it rolls back and tries again.

    A worker locks its outcomes' jobs in no fixed order, so a change that kept its locks while it waited could
    deadlock with it. The timeout is reset at the end, so that it does not apply to the commit or to the rest
    of a test's transaction.
    """
    sql = f"SET LOCAL lock_timeout = '50ms'; SELECT {call}, set_config('lock_timeout', NULL, true)"
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            [(answer, _)] = database.query(sql, parameters)
            return answer
        except DatabaseUnavailable as error:
            if error.code != LOCK_TIMEOUT or time.monotonic() > deadline:
                raise


def _states_to_search(action: Action, jobs: Filter) -> set[str]:
    """Return the states in which to look for jobs for this action."""
    states = set(STATES)
    if action != "discard":
        states.remove("done")  # The action would pass them over, and there may be very many.
    if action == "retry" and jobs.ids is None and jobs.state is None:
        states.remove("scheduled")  # Retrying a whole queue or kind must not run next week's jobs today.
    return states


def _matching(database: Database, jobs: Filter, where: str) -> Iterator[list[str]]:
    """Yield the ids of the matching jobs, a page at a time."""
    # Only jobs sent by now are taken, so that a change to a busy queue comes to an end.
    [(began,)] = database.query("SELECT clock_timestamp()")
    sql = f"""
        SELECT id::text FROM dramatiq.job AS job
        WHERE {where} AND sent_at <= %(began)s AND (%(after)s::uuid IS NULL OR id > %(after)s::uuid)
        ORDER BY job.id LIMIT {PAGE}
    """
    after = None
    while True:
        rows = database.query(sql, vars(jobs) | {"began": began, "after": after}, timeout=300)
        page = [id for (id,) in rows]
        yield page
        if len(page) < PAGE:
            return
        after = page[-1]


def pause(database: Database, scope: Scope, name: str, until: datetime | timedelta | None) -> None:
    """Pause a queue, kind, tenant or named limit. A timedelta counts from now by the database's clock."""
    end, value = "%s", None
    if isinstance(until, timedelta):  # Pass seconds, since an interval's day is not always 24 hours.
        end, value = (
            "clock_timestamp() + make_interval(secs => %s)",
            f"for {until.total_seconds():.15g} s",
        )
    elif until is not None:
        end, value = "%s::timestamptz", f"until {until.isoformat()}"
    given = until.total_seconds() if isinstance(until, timedelta) else until
    entry = _pause_entry("pause", scope, name, value)
    database.query(f"SELECT dramatiq.set_pause(%s, %s, {end})" + _ANNOUNCE, (scope, name, given, entry))


def resume(database: Database, scope: Scope, name: str) -> None:
    sql = "DELETE FROM dramatiq.paused WHERE scope = %s AND name = %s"
    database.query(sql + _ANNOUNCE, (scope, name, _pause_entry("resume", scope, name)))


def _pause_entry(action: str, scope: Scope, name: str, value: str | None = None) -> str:
    chosen: dict[str, Any] = {"name" if scope == "limit" else scope: name}
    return audit.entry(f"{action} limit" if scope == "limit" else action, **chosen, value=value)


def set_tenant_limit(database: Database, queue: str, tenant: str, most: int | None) -> None:
    if most is None:
        database.query(
            "DELETE FROM dramatiq.tenant_limit WHERE queue_name = %s AND tenant = %s" + _ANNOUNCE,
            (queue, tenant, audit.entry("reset tenant limit", queue=queue, tenant=tenant)),
        )
    else:
        database.query(
            "INSERT INTO dramatiq.tenant_limit VALUES (%s, %s, %s) "
            "ON CONFLICT (queue_name, tenant) DO UPDATE SET most = excluded.most" + _ANNOUNCE,
            (queue, tenant, most, audit.entry("set tenant limit", queue=queue, tenant=tenant, value=most)),
        )


def set_budget(database: Database, queue: str, budget: int | None) -> None:
    if budget is None:
        database.query(
            "DELETE FROM dramatiq.budget_override WHERE queue_name = %s" + _ANNOUNCE,
            (queue, audit.entry("reset budget", queue=queue)),
        )
    else:
        database.query(
            "INSERT INTO dramatiq.budget_override VALUES (%s, %s) "
            "ON CONFLICT (queue_name) DO UPDATE SET budget = excluded.budget" + _ANNOUNCE,
            (queue, budget, audit.entry("set budget", queue=queue, value=budget)),
        )


def declared(database: Database, scope: Scope) -> set[str]:
    """The queues, kinds or limits that workers have published."""
    table = {
        "queue": "name FROM dramatiq.declared_queue",
        "kind": "kind FROM dramatiq.route UNION SELECT name FROM dramatiq.kind_name",
        "limit": "limit_name FROM dramatiq.rate_rule WHERE limit_name <> ''",
    }[scope]
    return {name for (name,) in database.query(f"SELECT {table}")}


def in_use(database: Database, scope: Scope, name: str) -> bool:
    """Whether any job, pause or override has this name, declared or not."""
    jobs = "false" if scope == "limit" else f"EXISTS (SELECT FROM dramatiq.job WHERE {scope} = %(name)s)"
    [(found,)] = database.query(
        f"""
        SELECT EXISTS (SELECT FROM dramatiq.paused WHERE scope = %(scope)s AND name = %(name)s)
            OR %(scope)s = 'queue' AND %(name)s IN (
                SELECT queue_name FROM dramatiq.budget_override
                UNION SELECT queue_name FROM dramatiq.tenant_limit
            )
            OR {jobs}
        """,
        {"scope": scope, "name": name},
    )
    return bool(found)


def has_jobs(database: Database, tenant: str) -> bool:
    [(found,)] = database.query("SELECT EXISTS (SELECT FROM dramatiq.queue WHERE tenant = %s)", [tenant])
    return bool(found)


def has_unfinished(database: Database, queue: str) -> bool:
    [(found,)] = database.query(
        """
        WITH jobs AS NOT MATERIALIZED (SELECT * FROM dramatiq.queue WHERE queue_name = %(queue)s)
        SELECT EXISTS (SELECT FROM jobs WHERE state = 'queued' AND hold IS NULL)
            OR EXISTS (SELECT FROM jobs WHERE state = 'consumed')
            OR EXISTS (SELECT FROM jobs WHERE hold IN ('time', 'parents', 'key'))
            OR EXISTS (
                SELECT FROM dramatiq.postponed, json_to_recordset(postponed.jobs) AS job (queue text)
                WHERE %(queue)s IN (queue_name, job.queue)
            )
        """,
        {"queue": queue},
    )
    return bool(found)
