"""Our part of `manage.py migrate`.

It is no Django migration, since the schema has a version of its own and is upgraded outside any transaction.
"""

import sys
from typing import TextIO

from django.core.management import CommandError

from mainline_jobs.django.wiring import project_databases
from mainline_jobs.errors import MainlineError
from mainline_jobs.store import sandbox, schema


def migrate_schema(using: str, verbosity: int, stdout: TextIO | None = None, **signal: object) -> None:
    """It comes before the apps' migrations, so that those can send jobs."""

    def report(line: str) -> None:
        if verbosity:
            (stdout or sys.stdout).write(f"Mainline Jobs: {line}\n")

    database = project_databases().get(using)
    if database is None or database.problem:  # The system check reports the problem.
        return
    try:
        with database:
            before = schema.migrate(database, report)
    except MainlineError as error:
        raise CommandError(f"Mainline Jobs: {error}") from None
    if before < schema.VERSION:
        report(f"The schema is now at version {schema.VERSION}.")


def empty_test_database(using: str, **signal: object) -> None:
    """The flush after each TransactionTestCase sends this signal, and knows only the models' tables."""
    database = project_databases().get(using)
    if database and database.made_for_tests and not database.problem:
        sandbox.take(database, disposable=True)
