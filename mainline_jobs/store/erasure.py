"""Erasing a tenant: one pass over everything that can hold its name or its data.

A new table that can hold either belongs here. tests/erasure fails until the table is handled here, or is
listed there as holding neither.
"""

from typing import Any, NamedTuple

from mainline_jobs.store.control import BATCH, PAGE, change_with_lock_retries
from mainline_jobs.store.database import Database

# Few tables have an index by tenant, since every job would pay for it. So finding a tenant's rows reads whole
# tables, which is slow but holds up no worker.
_SCAN_TIMEOUT = 3600.0
_KEY_BATCH = 250  # Each key takes an advisory lock, and the server's table of locks is limited.

_OWN = "tenant = %(tenant)s"
_WAITERS = """
    SELECT job FROM dramatiq.step WHERE name = event.name AND coalesce(ending, sort) = 'wait_for_event'
        AND (SELECT state <> 'done' FROM dramatiq.queue WHERE message_id = job)
"""
# The rows that only need deleting, by table. A job's own rows go with the job.
_RECORDS = {
    "stored_schedule": _OWN,
    "attempt": _OWN,  # Attempts of a message that has since been sent again for another tenant.
    "tenant_limit": _OWN,
    "event": f"{_OWN} AND NOT EXISTS ({_WAITERS})",
    "rate_start": r"right(kind, length(%(tenant)s) + 1) = E'\x1e' || %(tenant)s",
}


class TenantCounts(NamedTuple):
    jobs: int
    running: int
    schedules: int


class Left(NamedTuple):
    """What is still there after a pass."""

    running: list[str]  # The tenant's jobs that have not stopped yet.
    holders: list[str]  # Other tenants' jobs that still need one of its results or events.
    more: bool  # Whether anything else is left, because it was locked or is new.


def counts_of(database: Database, tenant: str) -> TenantCounts:
    sql = f"""
        SELECT count(*), count(claim), (SELECT count(*) FROM dramatiq.stored_schedule WHERE {_OWN})
        FROM dramatiq.queue WHERE {_OWN}
    """
    return TenantCounts(*database.query(sql, {"tenant": tenant}, _SCAN_TIMEOUT)[0])


class Eraser:
    """The stages of erasing one tenant. Each method may be interrupted and repeated.

    `entry` is the audit entry, which does not name the tenant.
    """

    def __init__(self, database: Database, tenant: str, entry: str) -> None:
        self._database = database
        self._given = {"tenant": tenant, "entry": entry}
        self.jobs = 0  # How many it has removed.

    def stop_work(self) -> None:
        """Pause the tenant, cancel its running jobs and delete its schedules."""
        self._query(
            """
            INSERT INTO dramatiq.paused (scope, name) VALUES ('tenant', %(tenant)s) ON CONFLICT DO NOTHING;
            SELECT pg_notify('dramatiq.control', ''), dramatiq.record_action(%(entry)s, counted => 0)
            """
        )
        self._in_batches(
            f"SELECT message_id FROM dramatiq.queue WHERE {_OWN} AND claim IS NOT NULL AND NOT cancelled",
            "dramatiq.cancel(%(batch)s::uuid[])",
        )
        self._delete("stored_schedule")

    def remove_jobs(self) -> None:
        """Delete the tenant's postponed sends, and its jobs that are not running."""
        while self._query(f"SELECT dramatiq.erase_postponed(%(tenant)s, {BATCH})") == [(True,)]:
            pass
        find = f"SELECT message_id FROM dramatiq.queue WHERE {_OWN} AND claim IS NULL LIMIT {PAGE}"
        while True:
            removed = sum(
                self._in_batches(find, "dramatiq.erase_jobs(%(tenant)s, %(batch)s::uuid[], %(entry)s)")
            )
            self.jobs += removed
            if removed < PAGE / 2:  # The page was the last, or was mostly locked.
                return

    def remove_records(self) -> None:
        """Delete the tenant's rows in the tables other than `queue`."""
        self._in_batches(
            f"SELECT DISTINCT child FROM dramatiq.called WHERE {_OWN}",
            "dramatiq.erase_endings(%(tenant)s, %(batch)s::uuid[])",
        )
        for table in _RECORDS:
            self._delete(table)

    def remove_traces(self) -> None:
        """Delete what removing a job leaves behind, whoever removed it. So call this after `left`."""
        # Cancel any child that committed while its parent was being erased, and so still waits for it.
        self._in_batches(
            "SELECT DISTINCT parent FROM dramatiq.dependency, dramatiq.erasure_of(parent) "
            "WHERE status = 'wait'",
            "dramatiq.discard(dramatiq.never_sent(%(batch)s::uuid[]))",
        )
        while self._query(f"SELECT dramatiq.forget_unused_keys({_KEY_BATCH})") == [(True,)]:
            pass
        change_with_lock_retries(self._database, "dramatiq.forget_last_outcomes()", {})
        self._query("SELECT dramatiq.erase_from_history(%(tenant)s)")
        self._query("SELECT dramatiq.erase_from_audit(%(tenant)s)")

    def left(self) -> Left:
        """Find what is still there.

        It is one statement, since a worker may turn a schedule, an outcome or a postponed send into a job
        between two.
        """
        records = [f"EXISTS (SELECT FROM dramatiq.{table} WHERE {its})" for table, its in _RECORDS.items()]
        [row] = self._query(
            f"""
            SELECT ARRAY(SELECT message_id::text FROM dramatiq.queue WHERE {_OWN} AND claim IS NOT NULL),
                ARRAY(
                    SELECT job::text FROM (
                        SELECT job FROM dramatiq.called WHERE {_OWN}
                        UNION SELECT job FROM dramatiq.event, LATERAL ({_WAITERS}) AS waiter WHERE {_OWN}
                    ) AS holder
                    WHERE NOT EXISTS (SELECT FROM dramatiq.queue WHERE message_id = job AND {_OWN})
                ),
                EXISTS (SELECT FROM dramatiq.queue WHERE {_OWN} AND claim IS NULL)
                OR EXISTS (SELECT FROM dramatiq.postponed WHERE dramatiq.has_tenant(jobs, %(tenant)s))
                OR {" OR ".join(records)}
            """
        )
        return Left(*row)

    def forget_name(self) -> None:
        """Delete the tenant's pause, and the record of it.

        This comes last, since the pause holds the name.
        """
        self._query(
            """
            DELETE FROM dramatiq.paused WHERE scope = 'tenant' AND name = %(tenant)s;
            DELETE FROM dramatiq.circumstance
            WHERE sort IN ('tenant_paused', 'own_tenant_limit') AND name = %(tenant)s;
            SELECT pg_notify('dramatiq.control', '')
            """
        )

    def _query(self, sql: str) -> list[Any]:
        return self._database.query(sql, self._given, _SCAN_TIMEOUT)

    def _in_batches(self, find: str, change: str) -> list[Any]:
        # The newest first, so that most children go before their parents and need no cancelling.
        ids = sorted((str(id) for (id,) in self._query(find)), reverse=True)
        return [
            change_with_lock_retries(self._database, change, self._given | {"batch": ids[n : n + BATCH]})
            for n in range(0, len(ids), BATCH)
        ]

    def _delete(self, table: str) -> None:
        sql = f"""
            DELETE FROM dramatiq.{table} WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM dramatiq.{table} WHERE {_RECORDS[table]} LIMIT {BATCH} FOR UPDATE SKIP LOCKED
            ))
            RETURNING 1
        """
        while len(self._query(sql)) == BATCH:
            pass
