"""Procrastinate: the sync connector to enqueue, an async task to work."""

from collections.abc import Iterable

from procrastinate import App, BaseConnector, PsycopgConnector, SyncPsycopgConnector

from benchmarks import probe
from benchmarks.adapters import Target


def _app(connector: BaseConnector) -> App:
    app = App(connector=connector)
    app.task(name="noop")(probe.async_job)
    return app


def setup(target: Target) -> None:
    with _app(SyncPsycopgConnector(conninfo=target.dsn)).open() as app:
        app.schema_manager.apply_schema()


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    with _app(SyncPsycopgConnector(conninfo=target.dsn)).open() as app:
        for batch in batches:
            app.tasks["noop"].batch_defer(*({"n": n} for n in batch))


def send(target: Target, values: Iterable[int]) -> None:
    with _app(SyncPsycopgConnector(conninfo=target.dsn)).open() as app:
        for n in values:
            app.tasks["noop"].defer(n=n)


def work(target: Target, concurrency: int) -> None:
    _app(PsycopgConnector(conninfo=target.dsn)).run_worker(concurrency=concurrency)
