"""Support for django-tenants, which keeps the current tenant on each thread's connection.

An async job's code runs on several threads. Its ORM calls run on the thread where a layer chose the tenant,
and this module copies that choice to the others.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from django.db import connections

T = TypeVar("T")

# The connections of the job's own thread that have a tenant.
_job_connections: ContextVar[Sequence[Any]] = ContextVar("mainline_tenant_connections", default=())


def note_connections() -> None:
    """Remember which connections have a tenant. Called on an async job's own thread, before its layers."""
    _job_connections.set([one for one in connections.all() if hasattr(one, "set_tenant")])


def follow_in_coroutine() -> None:
    """Copy the tenant to the coroutine's connections, from which cache keys and file paths are made."""
    for source in _job_connections.get():
        target: Any = connections[source.alias]
        target.set_tenant(source.tenant, source.include_public_schema)


def follow_in_thread(call: Callable[[], T]) -> Callable[[], T]:
    """Wrap a call that the job passes to another thread, so that it runs in the job's tenant."""
    return partial(_call_in_tenant, sources, call) if (sources := _job_connections.get()) else call


def _call_in_tenant(sources: Sequence[Any], call: Callable[[], T]) -> T:
    targets: list[Any] = [connections[source.alias] for source in sources]
    try:
        for source, target in zip(sources, targets, strict=True):
            target.set_tenant(source.tenant, source.include_public_schema)
        return call()
    finally:
        for target in targets:
            target.set_schema_to_public()
