from contextlib import ExitStack
from types import SimpleNamespace

import dramatiq
import pytest

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.store import Database, migrate
from mainline_jobs.worker import Worker
from tests.support import QUICK


@pytest.fixture
def urls(url, other_empty_url):
    with Database(other_empty_url) as database:
        migrate(database)
    return {"eu": url, "us": other_empty_url}


@pytest.fixture
def databases(urls):
    with ExitStack() as stack:
        yield {name: stack.enter_context(Database(url)) for name, url in urls.items()}


@pytest.fixture
def deploy(urls, monkeypatch):
    """Give each shard a worker, and return the app as a web process has it, with no shard of its own.

    `define(broker, job)` declares the actors with `@job()`, once for each of those three brokers.
    """

    def build(define, home):
        with monkeypatch.context() as patch:
            patch.setenv("MAINLINE_SHARD", home)
            broker = Broker(shards=urls, registry=Registry(), timings=QUICK)
        stack.callback(broker.close)
        broker.registry.add_queue("work", budget=2)

        def job(**options):
            def declare(fn):
                broker.registry.add_kind(options.get("actor_name", fn.__name__), queue="work")
                return actor(fn, broker=broker, **{"store_results": True, "max_retries": 0} | options)

            return declare

        define(broker, job)
        return broker

    def deploy(define, workers=("eu", "us")):
        for name in workers:
            worker = Worker(build(define, name), ())
            worker.start()
            stack.callback(worker.stop, grace=0)
        broker = build(define, "")
        monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
        return SimpleNamespace(broker=broker, **broker.actors)

    with ExitStack() as stack:
        yield deploy
