"""Any number of messages, as batches of jobs of a bounded size."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator

from mainline_jobs.model import NewJob
from mainline_jobs.sending.messages import Message

# Small at first, so that the database starts early. Each is built while it takes the one before.
_FIRST_BATCH, LARGEST_BATCH = 80, 1000
BATCH_BYTES = 2**20
# Batches that are built on an event loop let its other tasks run this often.
_TURN = 0.002


class Batches(Iterator[list[NewJob]]):
    def __init__(self, prepare: Callable[[Message], NewJob], messages: Iterable[Message]) -> None:
        self._prepare = prepare
        self._messages = iter(messages)
        self.count = 0
        self.exhausted = False

    def __next__(self) -> list[NewJob]:
        batch: list[NewJob] = []
        room, size = min(self.count + _FIRST_BATCH, LARGEST_BATCH), 0
        for new in map(self._prepare, itertools.islice(self._messages, room)):
            batch.append(new)
            if (size := size + len(new.message)) > BATCH_BYTES:
                break
        else:
            self.exhausted = len(batch) < room
        if not batch:
            raise StopIteration
        self.count += len(batch)
        return batch


class AsyncBatches(AsyncIterator[list[NewJob]]):
    def __init__(
        self, prepare: Callable[[Message], NewJob], messages: Iterable[Message] | AsyncIterable[Message]
    ) -> None:
        self._prepare = prepare
        self._messages = aiter(messages) if isinstance(messages, AsyncIterable) else _awaitable(messages)
        self.count = 0

    async def __anext__(self) -> list[NewJob]:
        batch: list[NewJob] = []
        size, turn_ends = 0, time.monotonic() + _TURN
        while len(batch) < LARGEST_BATCH and size <= BATCH_BYTES:
            try:
                batch.append(self._prepare(await anext(self._messages)))
            except StopAsyncIteration:
                if not batch:
                    raise
                break
            size += len(batch[-1].message)
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN
        self.count += len(batch)
        return batch


async def _awaitable(messages: Iterable[Message]) -> AsyncIterator[Message]:
    for message in messages:
        yield message
