"""Any number of messages, as batches of jobs of a bounded size."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from mainline_jobs.model import NewJob
from mainline_jobs.sending.messages import Message

# Small at first, so that the database starts early. Each is built while it takes the one before.
_FIRST_BATCH, _LARGEST_BATCH = 80, 1000
_BATCH_BYTES = 2**20


class Batches(Iterator[list[NewJob]]):
    def __init__(self, prepare: Callable[[Message], NewJob], messages: Iterable[Message]) -> None:
        self._prepare = prepare
        self._messages = iter(messages)
        self.count = 0
        self.exhausted = False

    def __next__(self) -> list[NewJob]:
        batch: list[NewJob] = []
        room, size = min(self.count + _FIRST_BATCH, _LARGEST_BATCH), 0
        for new in map(self._prepare, itertools.islice(self._messages, room)):
            batch.append(new)
            if (size := size + len(new.message)) > _BATCH_BYTES:
                break
        else:
            self.exhausted = len(batch) < room
        if not batch:
            raise StopIteration
        self.count += len(batch)
        return batch
