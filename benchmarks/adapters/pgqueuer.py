"""pgqueuer on asyncpg and uvloop.

It refuses a batch larger than half of `max_concurrent_tasks`.
"""

from collections.abc import Iterable

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks import probe
from benchmarks.adapters import Target


async def _queries(target: Target) -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(target.dsn)))


def setup(target: Target) -> None:
    async def main() -> None:
        await (await _queries(target)).install()

    uvloop.run(main())


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    async def main() -> None:
        queries = await _queries(target)
        for batch in batches:
            await queries.enqueue(["noop"] * len(batch), [b"%d" % n for n in batch], [0] * len(batch))

    uvloop.run(main())


def send(target: Target, values: Iterable[int]) -> None:
    async def main() -> None:
        queries = await _queries(target)
        for n in values:
            await queries.enqueue("noop", b"%d" % n)

    uvloop.run(main())


def work(target: Target, concurrency: int) -> None:
    async def main() -> None:
        manager = QueueManager(await _queries(target))

        @manager.entrypoint("noop")
        async def noop(job: Job) -> None:
            await probe.async_job(int(job.payload))

        await manager.run(batch_size=concurrency // 2, max_concurrent_tasks=concurrency)

    uvloop.run(main())
