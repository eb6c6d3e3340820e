"""The queue of endings that an async job has yet to be given, in order of their positions."""

import asyncio
import heapq
import itertools
from dataclasses import dataclass
from functools import cached_property

from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.store.steps import StepKey


@dataclass(eq=False)
class Turn:
    """One ending's place in the queue. The step's task awaits `future`."""

    step: LiveStep
    position: int
    future: "asyncio.Future[None]"
    ready: bool = True  # False while the ending is still being stored.


class Turns:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._line: list[tuple[int, int, Turn]] = []
        self._count = itertools.count()

    @cached_property
    def _version_2_order(self) -> dict[StepKey, int]:
        """Schema version 2 stored no positions. Its endings come first, in order of their times."""
        return {key: n for n, key in enumerate(self._journal.history.stored)}

    def add(self, step: LiveStep, position: int | None, *, ready: bool = True) -> Turn:
        turn = Turn(step, position or 0, asyncio.get_running_loop().create_future(), ready)
        rank = self._version_2_order.get(step.key, 0) if position is None else 0
        heapq.heappush(self._line, (turn.position, rank * 2**32 + next(self._count), turn))
        return turn

    def first(self) -> Turn | None:
        while self._line and self._line[0][2].future.done():
            heapq.heappop(self._line)
        return self._line[0][2] if self._line else None

    def is_early(self, turn: Turn) -> bool:
        """Whether the first run had begun a step before this ending, which this run has yet to reach."""
        unreached = self._journal.history.first_unreached()
        return unreached is not None and unreached < turn.position

    def instead_of(self, early: Turn) -> Turn:
        """Choose the next turn for a job that cannot reach a stored step, because a deploy changed its code.

        The job may need the ending of a step that was added, or that ran again after its transaction was
        lost. If there is no such step, the unreached ones were removed, and `early` goes ahead.
        """
        added = [
            entry
            for entry in self._line
            if entry[2].step.began > early.position and not entry[2].future.done()
        ]
        if added and not self._journal.history.first_unreached_is_in_same_task(early.step.digests):
            return min(added)[2]
        self._journal.history.skip_before(early.position)
        return early
