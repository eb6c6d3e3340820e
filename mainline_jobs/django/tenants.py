"""django-tenants keeps the tenant on each thread's connection, and an async job's code runs on several.

The ORM's own calls run on the thread where a layer chose the tenant. This passes that choice on to the rest.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from django.db import connections

T = TypeVar("T")

# The connections of the job's own thread that have a tenant.
_leaders: ContextVar[Sequence[Any]] = ContextVar("mainline_tenant_connections", default=())


def note_connections() -> None:
    """On an async job's own thread, before its layers."""
    _leaders.set([one for one in connections.all() if hasattr(one, "set_tenant")])


def follow_in_coroutine() -> None:
    """A coroutine's connections never query, but cache keys and file paths are made from their tenant."""
    for leader in _leaders.get():
        follower: Any = connections[leader.alias]
        follower.set_tenant(leader.tenant, leader.include_public_schema)


def follow_in_thread(call: Callable[[], T]) -> Callable[[], T]:
    """For a call that a job's coroutine is about to pass to one of its queue's threads."""
    return partial(_call_in_tenant, leaders, call) if (leaders := _leaders.get()) else call


def _call_in_tenant(leaders: Sequence[Any], call: Callable[[], T]) -> T:
    followers: list[Any] = [connections[leader.alias] for leader in leaders]
    try:
        for leader, follower in zip(leaders, followers, strict=True):
            follower.set_tenant(leader.tenant, leader.include_public_schema)
        return call()
    finally:
        for follower in followers:
            follower.set_schema_to_public()
