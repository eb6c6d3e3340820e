"""Throwaway databases on an existing server, for demos and tests."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlencode

from mainline_jobs.errors import DatabaseError
from mainline_jobs.store.database import Database


@contextmanager
def scratch_database_on(url: str, options: str = "") -> Iterator[str]:
    """Create a database on the same server as `url`, yield its URL, and drop it.

    `options` is SQL that is appended to CREATE DATABASE, such as a TEMPLATE clause.
    """
    name = f"mainline_scratch_{uuid.uuid4().hex[:12]}"
    with Database(url) as server:
        try:
            with server.connect() as connection:
                connection.query_alone(f"CREATE DATABASE {name} {options}")
        except DatabaseError as error:
            raise DatabaseError(
                f"{error}. A scratch database needs a role with CREATEDB; "
                "unset DATABASE_URL to use a private server instead."
            ) from None
        others = {key: value for key, value in server.parameters.items() if key != "dbname"}
        try:
            yield f"postgresql:///{name}?{urlencode(others, quote_via=quote)}"
        finally:
            server.retrying(lambda c: c.query_alone(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)"))
