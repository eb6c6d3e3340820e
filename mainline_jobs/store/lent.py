"""A test's own connection in the place of ours, so that all we do is inside its open transaction."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import psycopg2
import psycopg2.extras

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store.connection import Connection, Parameters, Row, error_for, keep_ids_as_text

# Each statement has a savepoint, and those of two threads must not cross.
_turn = threading.RLock()


class LentConnection(Connection):
    """On a psycopg2 or psycopg 3 connection, which it never commits or closes."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self.session = None

    @property
    def reusable(self) -> bool:
        return not self._theirs.closed

    def query(self, sql: str, parameters: Parameters = None, timeout: float | None = 10.0) -> list[Row]:
        if sql.lstrip().startswith(("BEGIN", "COMMIT", "ROLLBACK")):
            _refuse()
        old = isinstance(self._theirs, psycopg2.extensions.connection)
        try:
            with _turn, self._savepoint():
                return (_on_psycopg2 if old else _on_psycopg)(self._theirs, sql, parameters)
        except self._theirs.DatabaseError as error:
            if error.diag.sqlstate is None:
                raise
            raise error_for(error.diag.sqlstate, error.diag.message_primary) from None

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        """As on a connection of ours, a statement that is refused leaves the next one free to run."""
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


# Both undo the app's own choice of types, since our rows are read as psycopg2 gives them by default.


def _on_psycopg2(connection: Any, sql: str, parameters: Parameters) -> list[Row]:
    with connection.cursor(cursor_factory=psycopg2.extensions.cursor) as cursor:
        keep_ids_as_text(cursor)
        psycopg2.extras.register_default_jsonb(cursor)
        cursor.execute(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []


def _on_psycopg(connection: Any, sql: str, parameters: Parameters) -> list[Row]:
    from psycopg import ClientCursor
    from psycopg.rows import tuple_row
    from psycopg.types.datetime import TimestamptzLoader
    from psycopg.types.json import JsonbLoader
    from psycopg.types.string import TextLoader

    with ClientCursor(connection, row_factory=tuple_row) as cursor:
        cursor.adapters.register_loader("uuid", TextLoader)
        cursor.adapters.register_loader("jsonb", JsonbLoader)
        cursor.adapters.register_loader("timestamptz", TimestamptzLoader)
        cursor.execute(sql, parameters)
        while cursor.nextset():  # Of several statements, the last one answers.
            pass
        return cursor.fetchall() if cursor.description else []
