"""The project's broker, put together once."""

from functools import cache, partial

import dramatiq

from mainline_jobs.broker import Broker
from mainline_jobs.django.connections import WorkerConnections, around_async_job, around_job
from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.runner import follow_connections, only_the_tests
from mainline_jobs.django.settings import read_settings
from mainline_jobs.django.transactions import aopen_transaction, open_transaction


@cache
def project_database() -> DjangoDatabase:
    return DjangoDatabase(read_settings().database)


@cache
def project_broker() -> Broker:
    database = project_database()
    broker = Broker(database, metric_prefix=read_settings().metric_prefix)
    broker.add_middleware(WorkerConnections())
    broker.chain.add_layer(around_job)
    broker.chain.add_async_layer(around_async_job)
    transactions = broker.sender.writer.transactions
    transactions.ambient = partial(open_transaction, database)
    transactions.async_ambient = partial(aopen_transaction, database)
    transactions.only_the_tests = lambda: only_the_tests(database.alias)
    follow_connections()
    dramatiq.set_broker(broker)
    return broker
