"""Running an upgrade's actions on a database that is in use."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mainline_jobs.errors import DatabaseUnavailable, MainlineError, SchemaError
from mainline_jobs.store.connection import Connection, Row
from mainline_jobs.store.database import Database
from mainline_jobs.store.schema import state
from mainline_jobs.store.schema.plan import Action, without_timeouts

Report = Callable[[str], None]

# It marks our statements in pg_stat_activity, since behind a pooler we cannot know which backend runs them.
_TAG = "/* mainline-jobs migrate */ "
_OURS = f"""
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND state = 'active' AND pid <> pg_backend_pid()
        AND strpos(query, '{_TAG}') BETWEEN 1 AND 100
"""
_LOCK_TIMEOUT, _DEADLOCK, _CANCELLED = "55P03", "40P01", "57014"
_REPEAT_AFTER = 10.0  # Seconds between two reports of the same thing.


@contextmanager
def turn(database: Database, report: Report) -> Iterator["Runner"]:
    """Wait until no other upgrade is running, and keep any other from starting.

    The lock belongs to a transaction that stays open, which works through a pooler. That transaction only
    ever tries for the lock: a statement that waited would hold a snapshot, and the running upgrade's index
    build would in turn wait for that.
    """
    with database.connect() as guard:
        runner = Runner(database, guard, report)
        while True:
            guard.query(f"BEGIN; {without_timeouts(local=True)}")
            if guard.query("SELECT pg_try_advisory_xact_lock(hashtext('dramatiq.upgrade'), 0)")[0][0]:
                break
            guard.query("ROLLBACK")
            runner.say("turn", "Waiting for another `mainline-jobs migrate` to finish.")
            time.sleep(0.2)
        while left := runner.look(_OURS):
            runner.say("left", f"Waiting for session {left[0][0]}, which an earlier `migrate` left running.")
            time.sleep(0.2)
        yield runner


class Runner:
    """Runs actions and reports their progress. `guard` is the connection that holds the upgrade's lock."""

    def __init__(self, database: Database, guard: Connection, report: Report) -> None:
        self._database = database
        self._guard = guard
        self._report = report
        self._reported_at: dict[object, float] = {}

    def run(self, action: Action) -> None:
        """Run an action, and keep trying for as long as it cannot get its locks."""
        if action.after_running_calls and self._database.retrying(state.read).has_retired:
            self._wait_for_running_calls()
        pause = 0.25
        while True:
            self._guard.query("SELECT 1")  # Raises if the connection with the upgrade's lock is lost.
            try:
                with self._watching(), self._database.connect() as connection:
                    self._run_concurrent(connection, action)
                    connection.query(_TAG + action.transaction, timeout=None)
                return
            except DatabaseUnavailable as error:
                if error.code not in (_LOCK_TIMEOUT, _DEADLOCK):
                    raise
            # Each try holds up sends and claims, so leave them most of the time.
            time.sleep(pause)
            pause = min(pause * 2, 3.0)

    def _run_concurrent(self, connection: Connection, action: Action) -> None:
        # Behind a pooler, a setting would stay with the backend and reach other clients.
        if action.concurrent and connection.session:
            connection.query(without_timeouts(local=False))
        try:
            for sql in action.concurrent:
                connection.query_alone(_TAG + sql)
        except DatabaseUnavailable as error:
            if error.code == _CANCELLED and not connection.session:
                raise SchemaError(
                    f"work on an index was cancelled ({error}). `migrate` cannot lift a statement_timeout "
                    "through a pooler: run it again with a DATABASE_URL that goes straight to PostgreSQL."
                ) from None
            raise

    def _wait_for_running_calls(self) -> None:
        """Wait for the calls that began in the old routines, for 5 s at most: an idle transaction may never
        end.
        """
        users = """
            SELECT DISTINCT virtualtransaction FROM pg_locks JOIN pg_class ON pg_class.oid = relation
            WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND relnamespace = 'dramatiq'::regnamespace AND pid <> pg_backend_pid()
        """
        time.sleep(0.1)  # A call that has only just begun holds no lock yet.
        running = set(self._guard.query(users))
        deadline = time.monotonic() + 5
        while running and time.monotonic() < deadline:
            time.sleep(0.05)
            running &= set(self._guard.query(users))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """During the block, report who blocks the upgrade and how far an index build has got."""
        done = threading.Event()

        def watch() -> None:
            # An outage is noticed before the next try.
            with suppress(MainlineError):
                while not done.wait(0.15):
                    self._name_blockers()
                    self._show_index_build()

        watcher = threading.Thread(target=watch, name="migrate-watcher", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _name_blockers(self) -> None:
        # Do not show a session's query, which may hold a job's arguments. For another role's session,
        # PostgreSQL hides the state and age.
        for pid, role, application, activity, seconds in self.look(
            f"""
            SELECT blocker.pid, usename, application_name, state,
                date_part('epoch', clock_timestamp() - xact_start)
            FROM ({_OURS}) AS ours, unnest(pg_blocking_pids(ours.pid)) AS blocker (pid)
            LEFT JOIN pg_stat_activity USING (pid)
            """
        ):
            facts = [
                role and f"role {role!r}",
                application and f"application {application!r}",
                activity,
                seconds is not None and f"began {seconds:.0f} s ago",
            ]
            # PostgreSQL gives 0 for a prepared transaction.
            who = (
                f"session {pid} ({', '.join(fact for fact in facts if fact)})"
                if pid
                else "a prepared transaction"
            )
            self.say(pid, f"  Waiting for {who}. Jobs keep running.")

    def _show_index_build(self) -> None:
        for phase, done, total in self.look(
            f"""
            SELECT phase, blocks_done, blocks_total FROM pg_stat_progress_create_index
            WHERE pid IN ({_OURS}) AND blocks_total > 0 AND phase LIKE '%scanning%'
            """
        ):
            self.say(phase, f"  {phase.capitalize()}, {done / total:.0%}")

    def look(self, sql: str) -> list[Row]:
        # Never on the guard. An index build that finds a statement under way waits for its whole transaction,
        # and the guard's ends only with the upgrade.
        return self._database.query(sql)

    def say(self, topic: object, line: str) -> None:
        """Report a line, unless one on the same topic was reported recently."""
        if time.monotonic() >= self._reported_at.get(topic, float("-inf")) + _REPEAT_AFTER:
            self._reported_at[topic] = time.monotonic()
            self._report(line)
