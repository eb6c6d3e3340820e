"""Awa, whose engine is Rust, on its queue storage and uvloop. Its bulk call is COPY."""

import asyncio
from collections.abc import Iterable
from dataclasses import make_dataclass

import awa
import uvloop

from benchmarks import probe
from benchmarks.adapters import Target

QUEUE = "bench"
Arguments = make_dataclass("Noop", [("n", int)])  # Awa names a kind after the class of its arguments.


def setup(target: Target) -> None:
    client = awa.Client(target.dsn)
    for install in (client.migrate, client.install_queue_storage):
        install()


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    copy = awa.Client(target.dsn).enqueue_many_copy
    for batch in batches:
        copy(list(map(Arguments, batch)), queue=QUEUE)


def send(target: Target, values: Iterable[int]) -> None:
    insert = awa.Client(target.dsn).insert
    for arguments in map(Arguments, values):
        insert(arguments, queue=QUEUE)


async def _noop(job: awa.Job) -> None:
    await probe.async_job(job.args.n)


async def _work(target: Target, concurrency: int) -> None:
    client = awa.AsyncClient(target.dsn, max_connections=20)
    client.task(Arguments, queue=QUEUE)(_noop)
    await client.start([{"name": QUEUE, "max_workers": concurrency, "claimers": 1}])
    await asyncio.Future()


def work(target: Target, concurrency: int) -> None:
    uvloop.run(_work(target, concurrency))
