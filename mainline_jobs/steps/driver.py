"""Deciding what happens next in an async job with steps, whenever its own code has come to rest.

The driver is a task beside the job's own. Those tell it where they are, through `sequencer.py`, and wait
until it gives one of them an ending, lets their steps start, cancels them or suspends the job.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mainline_jobs.steps import joining
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.open_waits import LOOK_EVERY, OpenWaits
from mainline_jobs.steps.timeouts import Timeouts
from mainline_jobs.steps.turns import Turn, Turns
from mainline_jobs.store.steps import Sort
from mainline_middleware import Cancelled
from mainline_middleware.awaited import Awaited
from mainline_middleware.tasks import JobTasks

T = TypeVar("T")
Task = asyncio.Task[Any]

# A failure may be on its way to end the attempt. A new step would make it final, and so waits up to this
# long.
_FAILURE_TRAVELS = 1.0
# A task that waits for a lock may be waiting for another job. So its job looks again after this long, and
# then after twice as long each time.
_LOCK_RECHECK = timedelta(minutes=1)
# For so long after an ending, a task that nothing awaits may be on its way to a step. Then it is a heartbeat.
_LOOSE_TASKS = 2.0
# A replay holds an ending back for so long while a task waits on a library. The task that the ending is for
# may have the very connection that the other is waiting for.
_ORDER_PATIENCE = 5.0
# The most turns of the event loop that a job gets to react. It may have a task that never rests.
_MOST_ROUNDS = 100


class JobCancelled(Exception):
    """Tells a step's task that the job's cancellation is to be raised at that step."""


class Driver:
    def __init__(self, journal: Journal, tasks: JobTasks) -> None:
        self._journal = journal
        self._tasks = tasks
        self.turns = Turns(journal)
        self.waits = OpenWaits(journal, self.turns, self.to_its_end)
        self.timeouts = Timeouts(journal, tasks, self.turns, self.waits)
        self.loaded = asyncio.Event()
        self.in_step: dict[Task, asyncio.Future[Any] | None] = {}  # Each with what it awaits from us.
        self.running: set[Task] = set()  # Those that are in a step's function, or in the database for it.
        self.stepped: WeakKeyDictionary[Task, Counter[tuple[Sort, str]]] = WeakKeyDictionary()
        self.cancellable: set[Task] = set()  # Those whose step would raise the job's cancellation.
        self.interrupted_steps: set[Task] = set()  # Those whose running step it has interrupted.
        self.ambiguous: list[
            asyncio.Future[None]
        ] = []  # Calls that wait to learn which stored step they are.
        self.starting: list[asyncio.Future[None]] = []  # New steps that wait to start.
        self.writes: set[asyncio.Future[Any]] = set()
        self._last_turn = perf_counter()
        self._unwinding = self._out_of_order = False
        self._changed = asyncio.Event()

    def notice(self) -> None:
        self._changed.set()

    def in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self._journal.database.in_thread(work, since=inf)  # The journal has its own patience.

    async def to_its_end(self, work: Callable[[], T]) -> T:
        """Blocking work that the attempt waits for, even if this task is cancelled."""
        self.writes.add(write := self.in_thread(work))
        write.add_done_callback(self.writes.discard)
        return await asyncio.shield(write)

    async def drive(self) -> None:
        journal = self._journal
        if not journal.loaded:
            await self._safely(journal.load)
        self.loaded.set()
        while True:
            for _ in range(_MOST_ROUNDS):
                activity = self._tasks.activity
                await asyncio.sleep(0)
                if self._tasks.activity == activity:
                    break
            self._changed.clear()
            try:
                wake_at = await self._advance()
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                journal.stopped, wake_at = journal.stopped or error, 0.0
            if self.in_step and not self.running:
                wake_at = min(wake_at, perf_counter() + LOOK_EVERY)  # Time alone may bring the job to rest.
            if wake_at > perf_counter():
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if wake_at == inf else wake_at - perf_counter()):
                        await self._changed.wait()

    async def _advance(self) -> float:
        """Do the next thing. Returns when to come back if nothing changes meanwhile."""
        journal = self._journal
        if journal.stopped is not None or journal.job.interruption not in (None, Cancelled):
            return self._unwind()
        if self.in_step:
            self.timeouts.adopt()
        self.timeouts.line_up()
        first = self.turns.first()
        if first and first.ready and not self.turns.is_early(first):
            return self._give(first)
        if self.ambiguous and self._at_rest():
            _allow(self.ambiguous)
            return 0.0
        self.starting = [one for one in self.starting if not one.done()]
        if (
            journal.cancellation.due
            and self.cancellable
            and not (self.starting and journal.history.is_replaying)
        ):
            if first is None:
                return self._cancel()
        elif self.starting:
            return await self._start()
        if first is not None:
            return self._when_blocked(first)
        return await self._look() if self.waits.by_step else inf

    def _give(self, turn: Turn) -> float:
        turn.future.set_result(None)
        self._last_turn = perf_counter()
        return 0.0

    async def _start(self) -> float:
        journal = self._journal
        if journal.history.after_own_errors:
            if not self._at_rest():
                return inf
            journal.check_same_path()
        held_until = self._last_turn + _FAILURE_TRAVELS
        if journal.pending_endings and not self._at_rest() and perf_counter() < held_until:
            return held_until
        if journal.shared.replaying and not (self.running or self.turns.first()):
            await self.to_its_end(partial(journal.go_on, None))
            journal.start_again_if_replaying()
        _allow(self.starting)
        return 0.0

    def _when_blocked(self, first: Turn) -> float:
        if self.turns.is_early(first):
            # Other tasks' running steps cannot lead to a step that only this ending's own task can reach.
            own = self._journal.history.first_unreached_is_in_same_task(first.step.digests)
            awaited = Awaited.TIME if self.running and not own else self._awaited()
            if awaited is Awaited.OUTSIDE and perf_counter() > self._last_turn + _ORDER_PATIENCE:
                self._out_of_order = True
            if awaited > (Awaited.OUTSIDE if self._out_of_order else Awaited.LOCK):
                return inf
            first = self.turns.instead_of(first)
            if first.ready:
                return self._give(first)
        stored = first.step.stored
        if stored is None or stored.ending != "abandoned":
            return inf
        # A timeout of some library's has to run out again, in real time.
        if perf_counter() > (deadline := self._last_turn + min(stored.seconds, 60) + 2) and self._at_rest():
            self._journal.refuse(
                f"step {first.step.key.name!r} was cancelled by the job's own code in an earlier run, and is "
                "not in this one. Put back what cancelled it, or retry the job from that step."
            )
        return max(deadline, perf_counter() + LOOK_EVERY)

    def _cancel(self) -> float:
        """Tell every unfinished step at once, when the job is at rest or its grace has run out."""
        cancellation = self._journal.cancellation
        if self.running or not self._at_rest():
            if perf_counter() < (overdue_at := cancellation.overdue_at(in_step=bool(self.running))):
                return overdue_at
            if self._journal.history.is_replaying and not self.running:
                return inf
        # It stays due until one of them has raised it, since a step's function may swallow its interruption.
        delivered = [
            task for task in self.in_step if task in self.cancellable and self._deliver_cancellation(task)
        ]
        self.cancellable.difference_update(delivered)
        return 0.0 if delivered else inf

    def _deliver_cancellation(self, task: Task) -> bool:
        if task in self.running:
            self.interrupted_steps.add(task)
            return task.cancel()
        if (awaited := self.in_step[task]) is None or awaited.done():
            return False
        awaited.set_exception(JobCancelled())
        return True

    async def _look(self) -> float:
        """Ask the database about the waits, and suspend the job if they are all that is left."""
        journal = self._journal
        awaited = Awaited.TIME if self.running else self._awaited()
        at_rest = awaited <= Awaited.LOCK
        if not at_rest and journal.history.first_unreached() is not None:
            return inf
        if not at_rest and perf_counter() < self.waits.look_at:
            return self.waits.look_at
        self.timeouts.update_waits(suspending=at_rest)
        if not (steps := self.waits.pending()):
            return inf
        self._changed.clear()
        delay = await self.waits.look(steps)
        if at_rest and delay is not None and not self._changed.is_set():
            if awaited is Awaited.LOCK:
                waited = min(step.stored.seconds if step.stored else 0 for step in steps)
                delay = min(delay, max(_LOCK_RECHECK, timedelta(seconds=waited)))
            try:
                await self.to_its_end(partial(journal.suspend, delay, steps))
            finally:
                await joining.aprevent_commit(journal)
        return 0.0

    def _unwind(self) -> float:
        """The job's first task goes first, or it could carry on from its other tasks' cancellation."""
        root, stopped = self._tasks.root, self._journal.stopped
        if self._unwinding or stopped is None:
            for awaited in self.in_step.values():
                if awaited is not None:
                    awaited.cancel()
        elif (awaited := self.in_step.get(root)) is not None and not awaited.done():
            self._unwinding = True
            awaited.set_exception(stopped)
            return 0.0
        elif root not in self.in_step and self._at_rest():
            self._unwinding = True
            root.cancel()
            return 0.0
        for timer in self.timeouts.rung:
            timer.fire()
        return inf

    async def _safely(self, work: Callable[[], object]) -> None:
        await asyncio.wait([done := self.in_thread(work)])
        self._journal.stopped = self._journal.stopped or done.exception()

    def _awaited(self) -> Awaited:
        """What the job's own code waits for, besides steps."""
        ours = [self._tasks.root, *self.stepped]
        recent = perf_counter() < self._last_turn + _LOOSE_TASKS
        return self._tasks.awaited(self._tasks.all() if recent else ours, self.in_step)

    def _at_rest(self) -> bool:
        return self._awaited() <= Awaited.LOCK


def _allow(waiting: list[asyncio.Future[None]]) -> None:
    for future in waiting:
        if not future.done():
            future.set_result(None)
    waiting.clear()
