"""Finding live processes that cannot run on this release's schema. `migrate` refuses until they stop."""

from mainline_jobs.model import Timings
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.schema import state

# A dramatiq-pg worker holds an advisory lock for each job that it is running or delaying.
_DRAMATIQ_PG_WORKERS = """
    SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND datname = current_database() AND application_name = 'dramatiq-pg'
"""
# Only version 1's workers have no declaration. Its table lacks that column, hence to_jsonb. A killed worker's
# row stays until a rescue, so this judges whether a worker is live as a rescue would.
_WORKERS = """
    SELECT DISTINCT format('the worker with pid %%s on %%s', pid, host) FROM dramatiq.worker AS w
    WHERE to_jsonb(w) ->> 'declaration' IS NULL AND heartbeat_at > now() - %(silent)s AND (
        heartbeat_at > now() - %(stale)s OR sessions IS NULL OR EXISTS (
            SELECT FROM pg_stat_activity AS session
            WHERE session.pid = ANY (sessions) AND coalesce(backend_start <= heartbeat_at, true)
        )
    )
    ORDER BY 1
"""
# A sender has no row, so it can be found only by its session's last statement.
_SENDERS = """
    SELECT format('the sender in session %%s', pid) FROM pg_stat_activity
    WHERE datname = current_database() AND state_change > now() - %(silent)s AND query ~ %(sends)s
    ORDER BY pid
"""
_SEND = r"^(SET TRANSACTION [A-Z ]+; )?(CALL|SELECT) dramatiq\.{}\("
_MOST_NAMED = 5


def reason_to_refuse(connection: Connection) -> str | None:
    """Return one line that names the old processes and says what to do, or None if there are none."""
    found = state.read(connection)
    if found.version == 0 and connection.query(_DRAMATIQ_PG_WORKERS):
        return (
            "dramatiq-pg workers are still holding jobs, which would run twice. "
            "Stop them, then run `mainline-jobs migrate` again. Producers can keep running."
        )
    if found.serves_from != 1:
        return None
    # Later releases call send_one and send_plain too.
    routines = "send(_one|_plain)?" if found.version == 1 else "send"
    parameters = {"stale": Timings.stale, "silent": Timings.silent, "sends": _SEND.format(routines)}
    live = [name for sql in (_WORKERS, _SENDERS) for (name,) in connection.query(sql, parameters)]
    if not live:
        return None
    names = " ".join(", ".join(live[:_MOST_NAMED]).split())
    more = f" and {len(live) - _MOST_NAMED} more" if len(live) > _MOST_NAMED else ""
    return (
        f"processes of the release with schema version 1 are live, and would fail on the new schema: "
        f"{names}{more}. Stop that release's workers and senders, then run `mainline-jobs migrate` again. "
        f"A killed worker counts for {Timings.stale.seconds} s more, and anything behind a pooler for "
        f"{Timings.silent.seconds} s."
    )
