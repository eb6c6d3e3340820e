"""Whether Django is running a test, and in which transactions. Django has no public way to ask."""

import sys
from weakref import WeakValueDictionary

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.transaction import Atomic

# Every thread's connections, since a test's code may run on a thread other than the one that holds its
# transaction.
_connections: WeakValueDictionary[int, BaseDatabaseWrapper] = WeakValueDictionary()


def follow_connections() -> None:
    connection_created.connect(_remember)
    for connection in connections.all(initialized_only=True):
        _remember(connection)


def _remember(connection: BaseDatabaseWrapper, **signal: object) -> None:
    _connections[id(connection)] = connection


def is_testing() -> bool:
    """Whether the test environment is set up, as `manage.py test` and pytest-django both do."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def in_test_case_transaction() -> dict[str, BaseDatabaseWrapper]:
    """The connections, by alias, that are in a TestCase's transaction."""
    if not is_testing():
        return {}
    return {
        connection.alias: connection
        for reference in _connections.valuerefs()
        if (connection := reference())
        and any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
    }


def around_a_job(block: Atomic) -> Atomic:
    """Mark an atomic block as one that the sandbox put around a job, as opposed to the job's own."""
    vars(block)["around_a_job"] = True
    return block


def in_test_transaction_only(alias: str) -> bool:
    """Whether a job is in a TestCase's transaction, and has opened no atomic block of its own."""
    connection = in_test_case_transaction().get(alias)
    return connection is not None and "around_a_job" in vars(connection.atomic_blocks[-1])
