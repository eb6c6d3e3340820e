"""Servers and databases that last for one `with` block."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mainline_jobs.local.server import LocalPostgres


@contextmanager
def temporary_postgres() -> Iterator[LocalPostgres]:
    """Start a server for a `with` block, and remove its data afterwards.

    Raises:
        LocalPostgresError: PostgreSQL is not installed, or did not start.
    """
    folder = Path(tempfile.mkdtemp(prefix="mainline-postgres-"))
    folder.chmod(0o711)  # Under root, the server's account has to pass through. What is inside stays private.
    with LocalPostgres(folder, temporary=True) as server:
        yield server


@contextmanager
def scratch_database() -> Iterator[str]:
    """Yield the URL of a new, unmigrated database for a `with` block, and drop it afterwards.

    If `DATABASE_URL` is set, the database is made on that server, where the role needs `CREATEDB`. Existing
    tables are never touched. Otherwise it is on a temporary server.

    Raises:
        LocalPostgresError: A temporary server is needed, and cannot be started.
    """
    from mainline_jobs.store.databases import scratch_database_on

    if url := os.environ.get("DATABASE_URL"):
        with scratch_database_on(url) as scratch:
            yield scratch
    else:
        with temporary_postgres() as server, scratch_database_on(server.url) as scratch:
            yield scratch
