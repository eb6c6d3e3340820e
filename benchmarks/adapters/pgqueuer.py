"""pgqueuer on asyncpg and uvloop.

It refuses a batch larger than half of `max_concurrent_tasks`.
"""

import asyncio
import time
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


def newcomers(dsn: str, backlog: int, length: float, count: int, gap: float) -> list[float]:
    """The waits of the jobs of a second kind that start within 5 s of the last one's send."""
    waits: list[float] = []

    async def main() -> None:
        queries, manager = (
            await _queries(Target(dsn, "", "")),
            QueueManager(await _queries(Target(dsn, "", ""))),
        )
        for _ in range(backlog // 1000):
            await queries.enqueue(["nap"] * 1000, [b""] * 1000, [0] * 1000)

        @manager.entrypoint("nap")
        async def nap(job: Job) -> None:
            await asyncio.sleep(length)

        @manager.entrypoint("other")
        async def other(job: Job) -> None:
            waits.append(time.monotonic() - float(job.payload))

        working = asyncio.create_task(manager.run(batch_size=5, max_concurrent_tasks=10))
        for _ in range(count):
            await asyncio.sleep(gap)
            await queries.enqueue("other", b"%f" % time.monotonic())
        await asyncio.sleep(5)
        working.cancel()

    uvloop.run(main())
    return waits
