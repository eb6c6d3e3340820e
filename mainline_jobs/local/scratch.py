"""Servers and databases that last for one `with` block."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mainline_jobs.local.server import LocalPostgres


@contextmanager
def temporary_postgres() -> Iterator[LocalPostgres]:
    """A started server on a temporary data folder, which is removed afterwards."""
    folder = Path(tempfile.mkdtemp(prefix="mainline-postgres-"))
    folder.chmod(0o711)  # Root's server account has to pass through; what is inside stays private.
    with LocalPostgres(folder, temporary=True) as server:
        yield server


@contextmanager
def scratch_database() -> Iterator[str]:
    """The URL of a new, empty database: on DATABASE_URL's server, or without one on a temporary server."""
    from mainline_jobs.store.databases import scratch_database_on

    if url := os.environ.get("DATABASE_URL"):
        with scratch_database_on(url) as scratch:
            yield scratch
    else:
        with temporary_postgres() as server, scratch_database_on(server.url) as scratch:
            yield scratch
