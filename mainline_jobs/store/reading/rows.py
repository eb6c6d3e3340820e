"""Running a read-only query."""

from collections.abc import Callable
from typing import TypeVar

from mainline_jobs.store.database import Database

T = TypeVar("T")

# JIT compilation would take longer than these queries do. SET LOCAL keeps the settings from reaching a
# pooler's other clients.
_SETTINGS = "SET LOCAL jit = off; SET LOCAL work_mem = '32MB'; SET LOCAL statement_timeout = '30s'; "


def read(database: Database, make: Callable[..., T], sql: str, /, **parameters: object) -> list[T]:
    """Run a query, and return `make(*columns)` for each row."""
    return [make(*row) for row in database.query(_SETTINGS + sql, parameters)]


def read_one(database: Database, make: Callable[..., T], sql: str, /, **parameters: object) -> T:
    """Like `read`, for a query that always gives one row."""
    [row] = read(database, make, sql, **parameters)
    return row
