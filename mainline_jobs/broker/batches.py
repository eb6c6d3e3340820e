"""Any number of messages, as batches of jobs of a bounded size."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from mainline_jobs.broker.hooks import Hooks
from mainline_jobs.broker.messages import Message
from mainline_jobs.model import NewJob

Prepare = Callable[[Message, None], tuple[Message, NewJob]]

# Small at first, so that the database starts early. Each is built while it takes the one before.
_FIRST_BATCH, _LARGEST_BATCH = 80, 1000
_BATCH_BYTES = 2**20


class Batches(Iterator[list[NewJob]]):
    def __init__(self, prepare: Prepare, hooks: Hooks, messages: Iterable[Message]) -> None:
        self._prepare = prepare
        self._hooks = hooks
        self._messages = iter(messages)
        self.count = 0
        self.exhausted = False

    def __next__(self) -> list[NewJob]:
        batch: list[NewJob] = []
        room, size = min(self.count + _FIRST_BATCH, _LARGEST_BATCH), 0
        announce = self._hooks.named("after_enqueue")
        for given in itertools.islice(self._messages, room):
            message, new = self._prepare(given, None)
            batch.append(new)
            if announce:
                self._hooks.call("after_enqueue", message, None)
            if (size := size + len(new.message)) > _BATCH_BYTES:
                break
        else:
            self.exhausted = len(batch) < room
        if not batch:
            raise StopIteration
        self.count += len(batch)
        return batch
