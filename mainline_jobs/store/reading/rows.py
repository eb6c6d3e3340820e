"""Running a query that only looks."""

from collections.abc import Callable
from typing import TypeVar

from mainline_jobs.store.database import Database

T = TypeVar("T")

# Compiling takes longer than these queries run. The settings end with the statement, as a pooler needs.
_SETTINGS = "SET LOCAL jit = off; SET LOCAL work_mem = '32MB'; SET LOCAL statement_timeout = '30s'; "


def read(database: Database, make: Callable[..., T], sql: str, /, **parameters: object) -> list[T]:
    """`make(*columns)` for each row."""
    return [make(*row) for row in database.query(_SETTINGS + sql, parameters)]


def read_one(database: Database, make: Callable[..., T], sql: str, /, **parameters: object) -> T:
    """The same, for a query that always gives one row."""
    [row] = read(database, make, sql, **parameters)
    return row
