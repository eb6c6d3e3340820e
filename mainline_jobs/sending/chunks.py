"""Splitting the messages of `enqueue_many` into chunks, each small enough for one statement."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator

from mainline_jobs.model import NewJob
from mainline_jobs.sending.messages import Message

# The first chunk is small, so that the database starts early. Each later one is built while the database
# writes the one before.
_FIRST_CHUNK, LARGEST_CHUNK = 80, 1000
CHUNK_BYTES = 2**20
# While a chunk is built on an event loop, the loop's other tasks get to run this often, in seconds.
_YIELD_EVERY = 0.002


class Chunks(Iterator[list[NewJob]]):
    def __init__(self, prepare: Callable[[Message], NewJob], messages: Iterable[Message]) -> None:
        self._prepare = prepare
        self._messages = iter(messages)
        self.count = 0
        self.exhausted = False

    def __next__(self) -> list[NewJob]:
        chunk: list[NewJob] = []
        room, size = min(self.count + _FIRST_CHUNK, LARGEST_CHUNK), 0
        for new in map(self._prepare, itertools.islice(self._messages, room)):
            chunk.append(new)
            if (size := size + len(new.message)) > CHUNK_BYTES:
                break
        else:
            self.exhausted = len(chunk) < room
        if not chunk:
            raise StopIteration
        self.count += len(chunk)
        return chunk


class AsyncChunks(AsyncIterator[list[NewJob]]):
    def __init__(
        self, prepare: Callable[[Message], NewJob], messages: Iterable[Message] | AsyncIterable[Message]
    ) -> None:
        self._prepare = prepare
        self._messages = aiter(messages) if isinstance(messages, AsyncIterable) else _awaitable(messages)
        self.count = 0

    async def __anext__(self) -> list[NewJob]:
        chunk: list[NewJob] = []
        size, yield_at = 0, time.monotonic() + _YIELD_EVERY
        while len(chunk) < LARGEST_CHUNK and size <= CHUNK_BYTES:
            try:
                chunk.append(self._prepare(await anext(self._messages)))
            except StopAsyncIteration:
                if not chunk:
                    raise
                break
            size += len(chunk[-1].message)
            if time.monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _YIELD_EVERY
        self.count += len(chunk)
        return chunk


async def _awaitable(messages: Iterable[Message]) -> AsyncIterator[Message]:
    for message in messages:
        yield message
