"""Our part of `manage.py migrate`, and of the flush between tests.

The schema is not built by a Django migration, since it has its own version and is upgraded outside any
transaction.
"""

import functools
import sys
from typing import Any, TextIO

from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db.backends.base.operations import BaseDatabaseOperations

from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.wiring import project_broker, project_databases
from mainline_jobs.errors import MainlineError
from mainline_jobs.store import sandbox, schema


def migrate_schema(using: str, verbosity: int, stdout: TextIO | None = None, **signal: object) -> None:
    """Build or upgrade the schema. This runs before the apps' migrations, so that those can send jobs."""

    def report(line: str) -> None:
        if verbosity:
            (stdout or sys.stdout).write(f"Mainline Jobs: {line}\n")

    database = project_databases().get(using)
    if database is None or database.problem:  # The system check reports the problem.
        return
    try:
        with database:
            before = schema.migrate(database, report)
            # The sandbox takes published routes as the sign of a real database, and would refuse it.
            if not database.only_for_tests:
                _publish_routes(database)
    except MainlineError as error:
        raise CommandError(f"Mainline Jobs: {error}") from None
    if before < schema.VERSION:
        report(f"The schema is now at version {schema.VERSION}.")


def empty_test_database(using: str, **signal: object) -> None:
    """Remove the jobs that migrations or a TransactionTestCase sent. Django knows only models' tables."""
    database = project_databases().get(using)
    if database and database.made_for_tests and not database.problem:
        sandbox.take(database, disposable=True)
        _publish_routes(database)


def _publish_routes(database: DjangoDatabase) -> None:
    """Store the routes now, or a trigger that calls `dramatiq.send` would fail until a worker starts."""
    broker = project_broker()
    # Unsound routes could move jobs to a queue that no worker will serve. The system check reports them.
    if not broker.registry.problems(broker):
        database.retrying(broker.publish)


@functools.cache
def extend_djangos_commands() -> None:
    """Patch `migrate --check`, `--plan` and the flush under `serialized_rollback`, which send no signal.

    Overriding the commands would conflict with other apps that do so, such as django-tenants.
    """
    handle, flush = migrate.Command.handle, BaseDatabaseOperations.execute_sql_flush

    @functools.wraps(handle)
    def handle_with_our_plan(command: migrate.Command, *args: Any, **options: Any) -> None:
        checking = options.get("check_unapplied")
        pending = _pending_change(options["database"]) if checking or options.get("plan") else None
        try:
            handle(command, *args, **options)
        finally:  # Django exits if it has a migration of its own to apply.
            if pending:
                command.stdout.write(f"Mainline Jobs: {pending}")
        if pending and checking:
            sys.exit(1)

    @functools.wraps(flush)
    def flush_with_jobs(operations: BaseDatabaseOperations, sql_list: Any) -> None:
        flush(operations, sql_list)
        empty_test_database(operations.connection.alias)

    migrate.Command.handle = handle_with_our_plan  # type: ignore[method-assign, assignment]
    BaseDatabaseOperations.execute_sql_flush = flush_with_jobs  # type: ignore[method-assign, assignment]


def _pending_change(alias: str) -> str | None:
    database = project_databases().get(alias)
    if database is None or database.problem:
        return None
    try:
        with database:
            if not schema.pending_sql(database):
                return None
            found = database.retrying(schema.state.read).version
    except MainlineError as error:
        raise CommandError(f"Mainline Jobs: {error}") from None
    if found == 0:
        return "The schema is missing, and `migrate` will build it."
    if found < schema.VERSION:
        return f"The schema is at version {found}, and `migrate` will upgrade it to {schema.VERSION}."
    return f"The schema's upgrade to version {found} is unfinished, and `migrate` will finish it."
