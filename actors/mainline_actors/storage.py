"""The app's own data: tables in the `mainline` schema, and a folder of files."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

import psycopg2
from psycopg2.extensions import make_dsn
from psycopg2.extras import NamedTupleCursor

from mainline_jobs.store import address

Cursor = NamedTupleCursor


@contextmanager
def transaction(url: str | None = None) -> Iterator[Cursor]:
    """One transaction on a connection of its own, so that an idle worker holds none for the app.

    A busier app would keep a pool, or connect through PgBouncer.
    """
    parameters = address.resolve(url)  # psycopg2's own error for a malformed URL would quote its password.
    with closing(psycopg2.connect(make_dsn(None, **parameters))) as connection, connection:
        yield connection.cursor(cursor_factory=Cursor)


def create_tables(db: Cursor) -> None:
    db.execute(files("mainline_actors").joinpath("schema.sql").read_text())


def files_folder() -> Path:
    """The folder with uploads, processed assets and trunk.log, which MAINLINE_FILES names."""
    return Path(os.environ.get("MAINLINE_FILES", ".mainline/files"))
