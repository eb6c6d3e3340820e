"""Building and upgrading the schema, and checking its version. docs/internals.md has the rules."""

from mainline_jobs.errors import SchemaError
from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.schema import old_processes, plan, runner, scripts, state
from mainline_jobs.store.schema.state import SchemaState

__all__ = ["VERSION", "check", "migrate", "pending_sql", "state"]

VERSION = 3


def check(connection: Connection) -> None:
    """Refuse a schema that is older than this release's, or so much newer that it no longer serves it."""
    found = _read_supported(connection).version
    if found < VERSION:
        where = f"at version {found}, and this release needs {VERSION}" if found else "missing"
        raise SchemaError(f"the Mainline Jobs schema is {where}. Run `mainline-jobs migrate`.")


def migrate(database: Database, report: runner.Report = lambda line: None) -> int:
    """Bring the schema up to date, and return the version that it had. `report` is given the progress."""
    release = scripts.read(scripts.SQL, VERSION)
    found = database.retrying(_read_supported)  # Waits a moment for a database that is still starting.
    if found.version == 0:
        with database.connect() as connection:
            connection.query(f"BEGIN; {plan.without_timeouts(local=True)}")
            connection.query("SELECT pg_advisory_xact_lock(hashtext('dramatiq.migrate'), 0)", timeout=None)
            found = _read_supported(connection)
            if found.version == 0:
                _refuse_old_processes(connection)
                connection.query(f"{plan.build(found, release)}; COMMIT", timeout=None)
                return 0
    if plan.upgrade(found, release):
        with runner.turn(database, report) as mine:
            found = database.retrying(_read_supported)
            actions = plan.upgrade(found, release)
            for number, action in enumerate(actions, 1):
                # Check before each action, since an old process may start until the schema refuses it.
                database.retrying(_refuse_old_processes)
                report(f"[{number}/{len(actions)}] {action.title}")
                mine.run(action)
    return found.version


def pending_sql(database: Database) -> str:
    """The SQL that `migrate` would run now. A comment comes first if it would refuse to."""
    release = scripts.read(scripts.SQL, VERSION)
    found = database.retrying(_read_supported)
    if found.version == 0:
        sql = f"BEGIN;\n\n{plan.build(found, release)};\n\nCOMMIT;\n"
    else:
        sql = "\n".join(map(str, plan.upgrade(found, release)))
    if sql and (reason := database.retrying(old_processes.reason_to_refuse)):
        return f"-- `migrate` would refuse now: {reason}\n\n{sql}"
    return sql


def _read_supported(connection: Connection) -> SchemaState:
    """Read the schema's state, and raise if it is too new to serve this release."""
    found = state.read(connection)
    if found.serves_from > VERSION:
        raise SchemaError(
            f"the Mainline Jobs schema is at version {found.version}, and no longer serves this release's "
            f"{VERSION}. Upgrade mainline-jobs to the release that migrated it."
        )
    return found


def _refuse_old_processes(connection: Connection) -> None:
    if reason := old_processes.reason_to_refuse(connection):
        raise SchemaError(reason)
