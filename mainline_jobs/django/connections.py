"""Django's connections around each job, as around a request."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import dramatiq
from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.core.cache import caches
from django.db import Error, connections, transaction

from mainline_jobs.django import pool, tenants
from mainline_jobs.django.runner import around_a_job
from mainline_middleware import AsyncProceed, Job, Proceed
from mainline_middleware.fibers import current_fiber
from mainline_middleware.thread_pool import after_thread_call
from mainline_middleware.waiting_thread import waiting_thread

# How long psycopg's pool uses a connection for, unless it is told otherwise.
_POOL_LIFETIME = 3600


class WorkerConnections(dramatiq.Middleware):
    """What a worker needs of Django's database settings, which are written for the web."""

    needs_thread = False

    def before_worker_boot(self, broker: dramatiq.Broker, worker: object) -> None:
        for connection in connections.all():
            # Or after a restart of the database, each kept connection would fail one job.
            connection.settings_dict["CONN_HEALTH_CHECKS"] = True
            if connection.vendor == "postgresql":
                _do_without_djangos_pool(connection)
                pool.lend_connections_to_jobs()
        after_thread_call.add(_give_back)
        _close_all()  # Those that the app opened as it was imported.

    def after_ack(self, broker: dramatiq.Broker, message: object) -> None:
        """Other middleware may have queried since the job ended. This is the last hook to run."""
        if current_fiber() is None:
            _give_back()

    after_nack = after_ack

    def before_worker_thread_shutdown(self, broker: dramatiq.Broker, thread: object) -> None:
        _close_all()


def _do_without_djangos_pool(connection: Any) -> None:
    """It keeps idle connections for minutes, and fails a job that has waited 30 s for one."""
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
    """As in a request under ASGI, all of the job's ORM calls run on one thread.

    That is the thread of its layers, so that what they set on the connection applies. A job that holds none
    gets one at its first call.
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
                pool.end_turns(job)


def has_yet_to_use_a_thread() -> bool:
    """Whether this coroutine's ORM calls would start a new thread, which then has no transaction."""
    context = SyncToAsync.thread_sensitive_context.get(None)
    called_from_thread = getattr(AsyncToSync.executors, "current", None)
    return not (context is None or called_from_thread or context in SyncToAsync.context_to_thread_executor)


def like_a_request(job: Job | None, work: Callable[[], object]) -> object:
    theirs = _in_a_tests_transaction()
    _tidy(theirs, interrupted=False)
    interrupted, borrowing = False, pool.borrower.set(job)
    try:
        return _in_savepoints(theirs, work) if theirs else work()
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        _tidy(theirs, interrupted)
        pool.end_turns(job)
        pool.borrower.reset(borrowing)
        caches.close_all()


def _in_a_tests_transaction() -> list[str]:
    """A transaction that is open outside a job is that of a test, which is draining its jobs."""
    return [one.alias for one in connections.all(initialized_only=True) if one.in_atomic_block]


def _give_back() -> None:
    if any(one.connection is not None for one in connections.all(initialized_only=True)):
        _tidy(_in_a_tests_transaction(), interrupted=False)
        pool.end_turns(None)  # No job has ended, but a closed connection leaves room for one that waits.


def _tidy(theirs: list[str], interrupted: bool) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.alias in theirs:
            continue
        connection.queries_log.clear()
        # A connection that cannot even be closed is gone, and that is no failure of the job's.
        with suppress(Error):
            if connection.in_atomic_block:
                # Left open. Django would keep this object, closed, and refuse every later job's queries.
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
            raised = error  # Raised outside the blocks: in a worker too, what the job wrote would stay.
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
        if not connection.in_atomic_block:  # That is a test's, which has started a worker in its own process.
            with suppress(Error):
                connection.close()
