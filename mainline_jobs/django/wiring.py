"""The project's broker, put together once."""

from functools import cache

import dramatiq

from mainline_jobs.broker import Broker
from mainline_jobs.django.connections import WorkerConnections, around_async_job, around_job
from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.settings import read_settings
from mainline_jobs.django.tenants import follow_in_thread
from mainline_jobs.django.test_state import follow_connections, in_test_transaction_only
from mainline_jobs.django.transactions import aopen_transaction, open_transaction
from mainline_jobs.store.shards import no_shard_chosen
from mainline_middleware.loop import around_thread_call


@cache
def project_databases() -> dict[str, DjangoDatabase]:
    """Each database that holds jobs, by its alias."""
    settings = read_settings()
    return {alias: DjangoDatabase(alias) for alias in settings.shards or [settings.database]}


def project_database() -> DjangoDatabase:
    """The only one, or else the current shard's."""
    if not isinstance(database := project_broker().shards.current, DjangoDatabase):
        raise no_shard_chosen(list(project_databases()))
    return database


@cache
def project_broker() -> Broker:
    settings, databases = read_settings(), project_databases()
    url, shards = (None, databases) if settings.shards else (databases[settings.database], None)
    broker = Broker(url, shards=shards, metric_prefix=settings.metric_prefix, timings=settings.timings)
    broker.add_middleware(WorkerConnections())
    broker.chain.add_layer(around_job, needs_thread=False)
    broker.chain.add_async_layer(around_async_job)
    around_thread_call.append(follow_in_thread)
    transactions = broker.sender.writer.transactions
    transactions.ambient = lambda: open_transaction(project_database(), settings.shards)
    transactions.async_ambient = lambda: aopen_transaction(project_database(), settings.shards)
    transactions.in_test_transaction_only = lambda: in_test_transaction_only(project_database().alias)
    follow_connections()
    dramatiq.set_broker(broker)
    return broker
