"""The awaited twin of `Writer`. It never blocks the event loop."""

import asyncio
import queue
from collections.abc import AsyncIterator, Iterator

from mainline_jobs.model import NewJob
from mainline_jobs.sending.async_batcher import AsyncBatcher
from mainline_jobs.sending.writer import Writer
from mainline_jobs.store import Database, sending
from mainline_jobs.store.database import share


class AsyncWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._batchers: dict[tuple[asyncio.AbstractEventLoop, str, Database], AsyncBatcher] = {}

    async def write(self, job: NewJob) -> str | None:
        """Returns the waiting job's message, if this one matched its unique key."""
        if query := await self._writer.transactions.acurrent():
            return next(iter(await sending.asend_on(query, [job])), None)
        key = asyncio.get_running_loop(), share(), self._writer.database
        if (batcher := self._batchers.get(key)) is None:
            batcher = self._batchers[key] = AsyncBatcher(self._writer.database, self._writer.unconfirmed)
            for old in list(self._batchers):
                if old[0].is_closed():
                    self._batchers.pop(old, None)
        return await batcher.write(job)

    async def write_all(self, chunks: AsyncIterator[list[NewJob]]) -> None:
        """Store all of the chunks or none."""
        if query := await self._writer.transactions.acurrent():
            async for chunk in chunks:
                await sending.asend_on(query, chunk)
        elif first := await anext(chunks, None):
            if second := await anext(chunks, None):
                await self._write_chunks(first, second, chunks)
            else:
                await self._writer.database.in_thread(lambda: self._writer.write_alone(first))

    async def _write_chunks(
        self, first: list[NewJob], second: list[NewJob], rest: AsyncIterator[list[NewJob]]
    ) -> None:
        """The event loop builds each chunk while a thread writes the previous one."""
        loop = asyncio.get_running_loop()
        feed: queue.SimpleQueue[list[NewJob] | bool] = queue.SimpleQueue()  # True commits, False rolls back.
        room = asyncio.Semaphore(1)

        def fed() -> Iterator[list[NewJob]]:
            yield second
            while isinstance(item := _take(feed, loop), list):
                loop.call_soon_threadsafe(room.release)
                yield item
            if not item:
                raise RuntimeError("aenqueue_many stored nothing, because it or its event loop was stopped.")

        writing = self._writer.database.in_thread(lambda: self._writer.write_chunks(first, fed()))
        writing.add_done_callback(lambda _: room.release())
        try:
            async for chunk in rest:
                await room.acquire()
                if writing.done():
                    break
                feed.put(chunk)
            feed.put(True)
            await writing
        finally:
            feed.put(False)
            writing.cancel()


def _take(
    feed: queue.SimpleQueue[list[NewJob] | bool], loop: asyncio.AbstractEventLoop
) -> list[NewJob] | bool:
    # A loop can stop without cancelling its tasks, and a thread that went on waiting would keep the
    # process from exiting.
    while True:
        try:
            return feed.get(timeout=1)
        except queue.Empty:
            if not loop.is_running():
                return False
