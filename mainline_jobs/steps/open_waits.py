"""The waits that an async job's tasks are in. One query checks them all."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

from mainline_jobs.steps import waiting
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.steps.turns import Turn, Turns
from mainline_jobs.steps.waiting import WaitSpec
from mainline_jobs.store.steps import StoredStep

# While a job is busy with other things, its waits are checked this often, in seconds.
LOOK_EVERY = 0.5

# Resolves when a wait is over, to its ending and its turn.
Over = asyncio.Future[tuple[StoredStep, Turn]]


class OpenWaits:
    def __init__(self, journal: Journal, turns: Turns, in_thread: Callable[[Any], Awaitable[Any]]) -> None:
        self._journal = journal
        self._turns = turns
        self._in_thread = in_thread
        self.by_step: dict[LiveStep, tuple[WaitSpec, Over]] = {}
        self.look_at = inf  # When the next look is due.

    def add(self, step: LiveStep, terms: WaitSpec) -> Over:
        self.by_step[step] = terms, (over := asyncio.get_running_loop().create_future())
        self.look_at = 0.0
        return over

    def remove(self, step: LiveStep) -> None:
        self.by_step.pop(step, None)

    def pending(self) -> list[LiveStep]:
        return [step for step, (_, over) in self.by_step.items() if not over.done()]

    async def look(self, steps: list[LiveStep]) -> timedelta | None:
        """End the waits that are over. If none is, return how soon the first is due."""
        asked = [(step, self.by_step[step][0]) for step in steps]
        position = waiting.reserve_positions(self._journal, len(asked))
        ended, delay = await self._in_thread(partial(waiting.look, self._journal, asked, position))
        self.look_at = perf_counter() + (0 if ended else min(delay.total_seconds(), LOOK_EVERY))
        for place, (step, ending) in enumerate(ended.items()):
            step.finished = ending.position is not None
            if step in self.by_step and not (over := self.by_step[step][1]).done():
                over.set_result(
                    (ending, self._turns.add(step, ending.position or position + place, ready=False))
                )
        return None if ended else delay
