"""Opening and releasing Django's connections around each job, as Django does around a request."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import dramatiq
from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.core.cache import caches
from django.db import Error, connections, transaction

from mainline_jobs.django import pool, tenants
from mainline_jobs.django.test_state import around_a_job
from mainline_middleware import AsyncProceed, Job, Proceed
from mainline_middleware.fibers import current_fiber
from mainline_middleware.thread_pool import after_thread_call
from mainline_middleware.waiting_thread import waiting_thread

# How long psycopg's pool uses a connection for, unless it is told otherwise.
_POOL_LIFETIME = 3600


class WorkerConnections(dramatiq.Middleware):
    """Adapts Django's database settings, which are written for web requests, to a worker."""

    needs_thread = False

    def before_worker_boot(self, broker: dramatiq.Broker, worker: object) -> None:
        for connection in connections.all():
            # Otherwise each kept connection would fail one job after a restart of the database.
            connection.settings_dict["CONN_HEALTH_CHECKS"] = True
            if connection.vendor == "postgresql":
                _disable_djangos_pool(connection)
                pool.lend_connections_to_jobs()
        after_thread_call.add(_release_idle_connections)
        _close_all()  # Close those that the app opened while it was imported.

    def after_ack(self, broker: dramatiq.Broker, message: object) -> None:
        """Other middleware may have queried since the job ended. This is the last hook to run."""
        if current_fiber() is None:
            _release_idle_connections()

    after_nack = after_ack

    def before_worker_thread_shutdown(self, broker: dramatiq.Broker, thread: object) -> None:
        _close_all()


def _disable_djangos_pool(connection: Any) -> None:
    """Django's pool keeps idle connections for minutes, and fails a job that has waited 30 s for one."""
    settings = connection.settings_dict
    if options := settings["OPTIONS"].get("pool"):
        connection.close()
        connection.close_pool()
        del settings["OPTIONS"]["pool"]
        settings["CONN_MAX_AGE"] = ({} if options is True else options).get("max_lifetime", _POOL_LIFETIME)


def around_job(job: Job, proceed: Proceed) -> object:
    if current_fiber() is not None:  # The job holds no thread, so `around_async_job` has all there is to do.
        return proceed(job)
    if job.is_async:
        tenants.note_connections()
    return like_a_request(job, lambda: proceed(job))


async def around_async_job(job: Job, proceed: AsyncProceed) -> object:
    """Run all of an async job's ORM calls on one thread, as in a request under ASGI.

    If the job holds a thread for its layers, that thread is used, so that what they set on the connection
    applies. Otherwise the job gets a thread at its first ORM call.
    """
    async with ThreadSensitiveContext() as context:
        if own_thread := waiting_thread.get():
            SyncToAsync.context_to_thread_executor[context] = own_thread
            tenants.follow_in_coroutine()
        try:
            return await proceed(job)
        finally:
            if not (own_thread or has_yet_to_use_a_thread()):
                await sync_to_async(_leave_thread)()
            if caches.all(initialized_only=True):
                await sync_to_async(caches.close_all)()
            if not own_thread:
                pool.end_requests(job)


def has_yet_to_use_a_thread() -> bool:
    """Whether this coroutine's ORM calls would start a new thread, which then has no transaction."""
    context = SyncToAsync.thread_sensitive_context.get(None)
    called_from_thread = getattr(AsyncToSync.executors, "current", None)
    return not (context is None or called_from_thread or context in SyncToAsync.context_to_thread_executor)


def like_a_request(job: Job | None, work: Callable[[], object]) -> object:
    """Call `work`, and release this thread's stale or unneeded connections before and after it."""
    test_aliases = _in_a_tests_transaction()
    _release_connections(test_aliases, interrupted=False)
    interrupted, borrowing = False, pool.borrower.set(job)
    try:
        return _in_savepoints(test_aliases, work) if test_aliases else work()
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        _release_connections(test_aliases, interrupted)
        pool.end_requests(job)
        pool.borrower.reset(borrowing)
        caches.close_all()


def _in_a_tests_transaction() -> list[str]:
    """The aliases with a transaction open outside any job, which can only be a test's, during a drain."""
    return [one.alias for one in connections.all(initialized_only=True) if one.in_atomic_block]


def _release_idle_connections() -> None:
    if any(one.connection is not None for one in connections.all(initialized_only=True)):
        _release_connections(_in_a_tests_transaction(), interrupted=False)
        pool.end_requests(None)  # No job has ended, but a closed connection leaves room for one that waits.


def _release_connections(test_aliases: list[str], interrupted: bool) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.alias in test_aliases:
            continue
        connection.queries_log.clear()
        # A connection that cannot even be closed is gone, and that is no failure of the job's.
        with suppress(Error):
            if connection.in_atomic_block:
                # The job left a transaction open. Django would keep this object, closed, and refuse every
                # later job's queries.
                del connections[connection.alias]
                connection.close()
            elif interrupted:  # It may be in the middle of a statement.
                connection.close()
            else:
                connection.close_if_unusable_or_obsolete()
                pool.take_back(connection)


def _in_savepoints(aliases: list[str], work: Callable[[], object]) -> object:
    """Keep a job's database error from aborting the test's transaction, which has to store that failure."""
    with ExitStack() as blocks:
        for alias in aliases:
            blocks.enter_context(around_a_job(transaction.atomic(alias)))
        try:
            return work()
        except Error:
            raise
        except BaseException as error:
            # Raise it outside the blocks, so that the job's writes stay as they would in a worker.
            raised = error
    raise raised


def _leave_thread() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            with suppress(Error):
                if not connection.in_atomic_block:
                    connection.close_if_unusable_or_obsolete()
                    pool.take_back(connection)
            with suppress(Error):
                connection.close()


def _close_all() -> None:
    for connection in connections.all(initialized_only=True):
        # An open transaction belongs to a test that has started a worker in its own process.
        if not connection.in_atomic_block:
            with suppress(Error):
                connection.close()
