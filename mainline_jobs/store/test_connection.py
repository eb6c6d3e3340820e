"""Using a test's connection in place of our own, so that our queries run inside the test's transaction."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import psycopg2
import psycopg2.extras

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store.connection import Connection, Parameters, Row, error_for, keep_ids_as_text

# Each statement has a savepoint, and two threads' savepoints must not interleave.
_statement_lock = threading.RLock()


class ConnectionOfTest(Connection):
    """Wraps a psycopg2 or psycopg 3 connection, which it never commits or closes."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self.session = self._role = None

    @property
    def reusable(self) -> bool:
        return not self._theirs.closed

    def query(self, sql: str, parameters: Parameters = None, timeout: float | None = 10.0) -> list[Row]:
        if sql.lstrip().startswith(("BEGIN", "COMMIT", "ROLLBACK")):
            _refuse()
        try:
            with _statement_lock, self._savepoint():
                return _run(self._theirs, sql, parameters)
        except self._theirs.DatabaseError as error:
            if error.diag.sqlstate is None:
                raise
            raise error_for(error.diag.sqlstate, error.diag.message_primary) from None

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        """Keep a failed statement from aborting the transaction, since our own connections autocommit."""
        with self._theirs.cursor() as cursor:
            cursor.execute("SAVEPOINT mainline_jobs")
            try:
                yield
            except BaseException:
                cursor.execute("ROLLBACK TO mainline_jobs")
                raise
            finally:
                cursor.execute("RELEASE mainline_jobs")

    def _execute(self, sql: str, parameters: Parameters) -> None:
        _refuse()

    def listen(self, *channels: str) -> None:
        _refuse()

    def close(self) -> None:
        pass


def _refuse() -> NoReturn:
    raise ConfigurationError(
        "a worker or a migration cannot run inside a test's transaction. Use the sandbox's drain, "
        "or a test that commits, such as a TransactionTestCase."
    )


def _run(connection: Any, sql: str, parameters: Parameters) -> list[Row]:
    """Run a statement and return psycopg2's default types, whichever driver and adapters the app uses."""
    if not isinstance(connection, psycopg2.extensions.connection):
        from mainline_jobs.store import psycopg3

        return psycopg3.query(connection, sql, parameters)
    with connection.cursor(cursor_factory=psycopg2.extensions.cursor) as cursor:
        keep_ids_as_text(cursor)
        psycopg2.extras.register_default_jsonb(cursor)
        cursor.execute(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []
