"""The app's own data: tables in the `mainline` schema, and a folder of files."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

import psycopg2
from psycopg2.extras import NamedTupleCursor

Cursor = NamedTupleCursor


@contextmanager
def transaction(url: str | None = None) -> Iterator[Cursor]:
    """One transaction on a connection of its own, so that an idle worker holds none for the app."""
    url = url or os.environ.get("DATABASE_URL")
    if not url:
        raise RuntimeError("DATABASE_URL is not set. Set it, or run under `mainline-jobs local --`.")
    with closing(psycopg2.connect(url)) as connection, connection:
        yield connection.cursor(cursor_factory=Cursor)


def create_tables(db: Cursor) -> None:
    db.execute(files("mainline_actors").joinpath("schema.sql").read_text())


def files_folder() -> Path:
    return Path(os.environ.get("MAINLINE_FILES", ".mainline/files"))
