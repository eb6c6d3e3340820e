"""What Django's test runner is doing. There is no public way to ask, so only this reads its internals."""

import sys
from weakref import WeakValueDictionary

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

# Those of every thread, since a test's code may run on others than the one that holds its transaction.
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


def held_by_test() -> dict[str, BaseDatabaseWrapper]:
    """The connections, by alias, that are in a TestCase's transaction."""
    if not is_testing():
        return {}
    return {
        connection.alias: connection
        for reference in _connections.valuerefs()
        if (connection := reference())
        and any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
    }
