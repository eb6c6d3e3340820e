"""DBOS: a queued workflow of five steps. Its queue is polled every 10 ms, where the default is a second."""

import signal
from collections.abc import Iterable
from itertools import chain

from dbos import DBOS, DBOSClient

from benchmarks import probe
from benchmarks.adapters import Target

_stored_echo = DBOS.step(name="echo")(probe.echo)


@DBOS.workflow(name="five_steps")
def five_steps(n: int) -> None:
    for number in range(probe.STEPS):
        _stored_echo(number)
    probe.job(n)


def setup(target: Target) -> None:
    """Launching installs the schema."""
    DBOS(config={"name": "bench", "log_level": "ERROR", "system_database_url": target.dsn})
    DBOS.launch()


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    client = DBOSClient(system_database_url=target.dsn)
    for n in chain.from_iterable(batches):
        client.enqueue({"workflow_name": "five_steps", "queue_name": "bench"}, n)


def work(target: Target, concurrency: int) -> None:
    setup(target)
    DBOS.register_queue("bench", polling_interval_sec=0.01, worker_concurrency=concurrency)
    signal.pause()
