"""Which of Django's transactions a send joins."""

from collections.abc import Collection
from functools import cache

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from mainline_jobs.django.connections import has_yet_to_use_a_thread
from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.test_state import in_test_case_transaction
from mainline_jobs.errors import ConfigurationError
from mainline_jobs.store.callers import AsyncQuery, CallerConnection
from mainline_middleware import current_job, safe_logger
from mainline_middleware.native import under_gevent

logger = safe_logger("mainline_jobs.django")


def open_transaction(database: DjangoDatabase, shards: Collection[str]) -> object | None:
    """The connection to the jobs' database that this thread has a transaction on, if any."""
    if problem := database.problem:
        raise ConfigurationError(problem)
    if _in_transaction(connection := connections[database.alias]):
        database.refuse_real_database_in_test()
        return connection
    if connection_of_test := in_test_case_transaction().get(database.alias):
        driver: object = (
            connection_of_test.connection
        )  # Django's wrapper refuses any thread but the test's own.
        return driver
    for other in connections.all(initialized_only=True):
        if other.alias in shards and _in_transaction(other):
            raise ConfigurationError(
                f"the current shard is {database.alias!r}, so this call cannot join the transaction that is "
                f"open on {other.alias!r}. Put it inside `with broker.shard({other.alias!r}):`, or in "
                f"transaction.on_commit(..., using={other.alias!r}) if it is meant for {database.alias!r}."
            )
        if other.in_atomic_block:
            _warn_once(other.alias, database.alias)
    return None


async def aopen_transaction(database: DjangoDatabase, shards: Collection[str]) -> AsyncQuery | None:
    """As `open_transaction`, for the thread on which a coroutine's ORM calls run."""
    # Under gevent that thread is a greenlet beside the loop, where Django refuses the ORM.
    if under_gevent():
        return None
    # A job that only sends or stores steps must not get a thread for that.
    if current_job() is not None and has_yet_to_use_a_thread() and _starts_without_transaction(database):
        return None
    connection = await sync_to_async(open_transaction)(database, shards)
    return None if connection is None else sync_to_async(CallerConnection(connection, database).query)


def _starts_without_transaction(database: DjangoDatabase) -> bool:
    return bool(connections.settings[database.alias]["AUTOCOMMIT"]) and not in_test_case_transaction()


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]
    return not connection.autocommit


@cache
def _warn_once(theirs: str, ours: str) -> None:
    logger.warning(
        "Jobs are in database %r, so a send inside atomic(using=%r) is stored at once and is not rolled "
        "back. Put it in transaction.on_commit(..., using=%r).",
        ours,
        theirs,
        theirs,
    )
