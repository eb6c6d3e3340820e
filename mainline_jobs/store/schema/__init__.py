"""Building the schema, and checking its version."""

import json

from dramatiq_pg import generate_init_sql

from mainline_jobs.errors import SchemaError
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.schema import scripts

VERSION = 2


def version(connection: Connection) -> int:
    """The schema's version. An empty database and a stock dramatiq-pg one are both at 0."""
    # From the catalog's table, not its cache, which may be stale after waiting for another migration.
    if not connection.query(
        "SELECT 1 FROM pg_tables WHERE schemaname = 'dramatiq' AND tablename = 'migration'"
    ):
        return 0
    if not connection.query(
        "SELECT 1 FROM pg_tables WHERE schemaname = 'dramatiq' AND tablename = 'schema_state'"
    ):
        return 1
    return int(
        connection.query(
            "SELECT max(greatest(m.version, s.version)) FROM dramatiq.migration m, dramatiq.schema_state s"
        )[0][0]
    )


def check(connection: Connection) -> None:
    found = version(connection)
    _refuse_newer(found)
    if found < VERSION:
        state = f"at version {found}, and this release needs {VERSION}" if found else "missing"
        raise SchemaError(f"the Mainline Jobs schema is {state}. Run `mainline-jobs migrate`.")


def migrate(database: Database) -> int:
    """Bring the schema up to date in one transaction, and return the version that it had."""
    database.query("SELECT 1")  # Waits a moment for a database that is still starting.
    with database.connect() as connection:
        connection.query("BEGIN; SELECT pg_advisory_xact_lock(hashtext('dramatiq.migrate'), 0)", timeout=None)
        found = version(connection)
        _refuse_newer(found)
        if found == 0:
            _prepare_stock_schema(connection)
            release = scripts.read(scripts.SQL, VERSION, 1)
            statements = [
                "SET LOCAL check_function_bodies = off",
                *(step.sql.replace("CONCURRENTLY", "", 1) for step in release.steps if not step.drops),
                *(definition.sql for definition in release.definitions),
                *(step.sql.replace("CONCURRENTLY", "", 1) for step in release.steps if step.drops),
                scripts.text("adopt.sql"),
                scripts.text("state.sql"),
                "INSERT INTO dramatiq.migration (version) VALUES (1)",
            ]
            connection.query(";\n".join(statements), timeout=None)
            connection.query(
                "UPDATE dramatiq.schema_state SET version = %s, applied = %s, definitions = %s",
                [VERSION, [step.digest for step in release.steps], json.dumps(release.digests)],
            )
        connection.query("COMMIT", timeout=None)
    return found


def _prepare_stock_schema(connection: Connection) -> None:
    if not connection.query("SELECT 1 FROM pg_tables WHERE schemaname = 'dramatiq' AND tablename = 'queue'"):
        connection.query(generate_init_sql())
    elif connection.query(
        # A stock worker holds an advisory lock for each job that it is running or delaying.
        """
        SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND datname = current_database() AND application_name = 'dramatiq-pg'
        """
    ):
        raise SchemaError(
            "dramatiq-pg workers are still holding jobs, which would run twice. "
            "Stop them, then run `mainline-jobs migrate` again. Producers can keep running."
        )


def _refuse_newer(found: int) -> None:
    if found > VERSION:
        raise SchemaError(
            f"the Mainline Jobs schema is at version {found}, newer than this release's {VERSION}. "
            "Upgrade mainline-jobs to the release that migrated it."
        )
