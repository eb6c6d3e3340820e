"""The SQL that takes a schema from its state to a release's. Nothing here touches a database."""

import json
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from dramatiq_pg import generate_init_sql

from mainline_jobs.store.schema import scripts
from mainline_jobs.store.schema.scripts import Release, Step
from mainline_jobs.store.schema.state import SchemaState

# While a request for a table's lock waits, every send and claim waits behind it. This is also shorter than
# PostgreSQL's deadlock_timeout, so `migrate` gives up before a worker can be chosen as a deadlock's victim.
LOCK_TIMEOUT = "300ms"


def without_timeouts(*, local: bool) -> str:
    """Return SQL that lifts any timeouts of the role or database. Older servers lack some of the settings."""
    return (
        f"SELECT set_config(name, '0', {str(local).lower()}) FROM pg_settings WHERE name IN\n"
        "('statement_timeout', 'lock_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout')"
    )


@dataclass(frozen=True)
class Action:
    """A part of an upgrade that is safe to start again, wherever it was cut off."""

    title: str
    transaction: str
    # Statements that cannot be in a transaction. They run first, and `transaction` records them.
    concurrent: tuple[str, ...] = ()
    after_running_calls: bool = False

    def __str__(self) -> str:
        return f"-- {self.title}\n" + "".join(f"{sql};\n" for sql in (*self.concurrent, self.transaction))


def build(state: SchemaState, release: Release) -> str:
    """Return the SQL that builds the whole schema from version 0, to be run in one transaction."""
    applied = ",".join(step.digest for step in release.steps if step.version > 1)
    return ";\n\n".join(
        [
            *([] if state.has_queue_table else [generate_init_sql().strip().removesuffix(";")]),
            *(_blocking(step) for step in release.steps if not step.late),
            # A routine's text may then name what is defined after it.
            "SET LOCAL check_function_bodies = off",
            *(definition.sql for definition in release.definitions),
            *(_blocking(step) for step in release.steps if step.late),
            scripts.text("adopt.sql"),
            scripts.text("state.sql"),
            f"UPDATE dramatiq.schema_state SET applied = '{{{applied}}}'",
            _record_definitions(release),
        ]
    )


def _blocking(step: Step) -> str:
    return step.sql.replace("CONCURRENTLY", "", 1) if step.builds or step.drops else step.sql


def upgrade(state: SchemaState, release: Release) -> list[Action]:
    """Return the actions that are left for a database at version 1 or later, which may be in use."""
    if state.version > release.version:
        return []
    sweep = Action(
        "Drop the retired routines", _transaction(scripts.text("sweep.sql")), after_running_calls=True
    )
    # Include earlier versions' steps, since their late steps run after that version has been recorded.
    steps = [step for step in release.steps if step.version > 1 and step.digest not in state.applied]
    actions = [sweep] if state.has_retired else []
    if not state.recorded:
        actions.append(Action("Start a record of the upgrade", _transaction(scripts.text("state.sql"))))
    actions += [_step(step) for step in steps if not step.late]
    if state.version < release.version or state.definitions != release.digests:
        actions += [_replace(release), sweep]
    return actions + [_step(step) for step in steps if step.late]


def _step(step: Step) -> Action:
    title = f"{step.version:04}/{step.script}: {textwrap.shorten(step.sql, 70, placeholder=' ...')}"
    record = f"UPDATE dramatiq.schema_state SET applied = array_append(applied, '{step.digest}')"
    if index := step.builds or step.drops:
        # A build that was cut off leaves an invalid index under its name.
        drop = f"DROP INDEX CONCURRENTLY IF EXISTS dramatiq.{index}"
        return Action(title, _transaction(record), (drop, step.sql) if step.builds else (drop,))
    statements = [step.sql]
    if re.search(r"CREATE\s+(\w+\s+)?(TABLE|SEQUENCE)|serial\b", step.sql):
        remember = (
            "SELECT set_config('dramatiq.old_relations', array_agg(oid)::text, true)\n"
            "FROM pg_class WHERE relnamespace = 'dramatiq'::regnamespace"
        )
        statements = [remember, step.sql, scripts.text("grants.sql")]
    tables = re.findall(r"^ALTER\s+TABLE\s+(dramatiq\.\w+)", step.sql)
    return Action(title, _transaction(*statements, record, tables=tables))


def _replace(release: Release) -> Action:
    wanted = ",\n".join(
        f"['{definition.sort}', '{definition.name}', $definition${definition.sql}$definition$]"
        for definition in release.definitions
    )
    return Action(
        "Replace the routines, views and triggers",
        _transaction(
            "SET LOCAL check_function_bodies = off",
            scripts.text("replace.sql"),
            f"CALL dramatiq.migrate_replace({_digests(release)}, ARRAY[\n{wanted}\n])",
            "DROP PROCEDURE dramatiq.migrate_replace, dramatiq.migrate_retire",
            _record_definitions(release),
        ),
    )


def _digests(release: Release) -> str:
    return f"'{json.dumps(release.digests)}'"


def _record_definitions(release: Release) -> str:
    return f"UPDATE dramatiq.schema_state SET version = {release.version}, definitions = {_digests(release)}"


def _transaction(*statements: str, tables: Iterable[str] = ()) -> str:
    """Join statements into one transaction. Sent as one string, it holds no lock while waiting for us."""
    # Autovacuum gives way only to a request that has waited for a second, which is longer than LOCK_TIMEOUT.
    # So first wait, with no timeout, for the lock that autovacuum holds. That stops no reader or writer.
    locks = [f"LOCK {table} IN SHARE UPDATE EXCLUSIVE MODE" for table in tables]
    brief = f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'"
    return ";\n".join(["BEGIN", without_timeouts(local=True), *locks, brief, *statements, "COMMIT"])
