"""The outcomes that a group has yet to store, in the order in which their jobs ended."""

from collections import deque

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome

Batch = list[tuple[Claim, Outcome]]

# About the most that one round trip carries, unless a single outcome is larger.
_TRIP_BYTES = 4 * 2**20


class Outbox:
    """Any thread may `add`. Only the dispatcher reads and removes."""

    def __init__(self) -> None:
        self._added: deque[tuple[Claim, Outcome]] = deque()
        self._collected: Batch = []  # A list of its own, since a deque cannot be read while it grows.
        self.add = self._added.append

    def __len__(self) -> int:
        return len(self._added) + len(self._collected)

    @property
    def has_leftovers(self) -> bool:
        """Whether some outcomes did not fit in the last batch."""
        return bool(self._collected)

    def first(self, most: int) -> Batch:
        """Return the oldest outcomes that fit in one trip. They stay here until `remove` is called."""
        added = self._added
        self._collected += [added.popleft() for _ in range(len(added))]
        batch = self._collected[:most]
        size = 0
        for n, (_, outcome) in enumerate(batch):
            large = outcome.result or outcome.followers or outcome.message or outcome.failure
            if large and (size := size + outcome.size) > _TRIP_BYTES:
                return batch[: max(n, 1)]
        return batch

    def remove(self, batch: Batch) -> None:
        del self._collected[: len(batch)]
