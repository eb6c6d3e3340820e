"""A lock that lets one operator at a time check something and then change it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mainline_jobs.errors import MainlineError
from mainline_jobs.store.database import Database
from mainline_jobs.store.test_connection import ConnectionOfTest

_PATIENCE = 30.0  # Seconds.


@contextmanager
def operator_lock(database: Database, subject: str) -> Iterator[None]:
    """Hold the operators' lock on `subject` for the block. Workers and senders never take it.

    The lock has a connection of its own, since a change may take many transactions. It belongs to a
    transaction and not to the session, so that it works through a pooler.
    """
    with database.connect() as connection:
        if isinstance(connection, ConnectionOfTest):  # All that a test does is in one transaction already.
            yield
            return
        connection.query("BEGIN")
        lock = "SELECT pg_advisory_xact_lock(hashtext('dramatiq.order'), hashtext(%s))"
        connection.query(lock, [ascii(subject)], _PATIENCE)
        try:
            yield
        finally:
            # Losing the connection lets go of the lock too, and must not hide what the change did.
            with suppress(MainlineError):
                connection.query("ROLLBACK")
