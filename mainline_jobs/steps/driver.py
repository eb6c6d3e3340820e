"""The task that decides what happens next in an async job with steps.

The job's own tasks report to it through `sequencer.py`, and wait. The driver then does one thing at a time:
it gives one task its step's ending, lets new steps start, delivers a cancellation, or suspends the job.

A job is *at rest* when each of its tasks waits only for a step, a lock or another such task.

In a replay, an ending is held back until the job has reached every step that began before it. The driver
stops waiting for those steps when the job is at rest, since a deploy may have removed them, or after
`_ORDER_WAIT`. From then on only the digests of the steps' arguments guard the order.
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

# After a step fails, new steps wait up to this many seconds. The error may be about to end the attempt, and
# starting a step would make it final.
_FAILURE_WAIT = 1.0
# A task that waits for a lock may be waiting for another job. So its job is woken after this long, and then
# after twice as long each time.
_LOCK_RECHECK = timedelta(minutes=1)
# For this many seconds after an ending, a task that nothing awaits may be on its way to a step. After that it
# is taken for a background task, such as a heartbeat, and does not keep the job from being suspended.
_UNAWAITED_TASK_WAIT = 2.0
# The most seconds that a replay holds an ending back while another task waits in a library. The task that is
# held back may have the connection that the other is waiting for.
_ORDER_WAIT = 5.0
# The most iterations of the event loop that a job gets to react to an ending. One of its tasks may never
# rest.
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
        # The tasks that are in a step, each with the future that it awaits from the driver.
        self.in_step: dict[Task, asyncio.Future[Any] | None] = {}
        self.running: set[Task] = set()  # The tasks that are in a step's function or queries.
        self.stepped: WeakKeyDictionary[Task, Counter[tuple[Sort, str]]] = WeakKeyDictionary()
        self.cancellable: set[Task] = set()  # The tasks whose step may raise Cancelled.
        # The tasks whose running step a cancellation has interrupted.
        self.interrupted_steps: set[Task] = set()
        self.ambiguous: list[
            asyncio.Future[None]
        ] = []  # Calls that wait to learn which stored step they are.
        self.starting: list[asyncio.Future[None]] = []  # New steps that wait to start.
        self.writes: set[asyncio.Future[Any]] = set()
        self._last_turn = perf_counter()
        self._unwinding = self._out_of_order = False
        self._changed = asyncio.Event()

    def notice(self) -> None:
        """Wake the driver, because the state of the job's tasks has changed."""
        self._changed.set()

    def in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        # No deadline here, since the journal has its own.
        return self._journal.database.in_thread(work, since=inf)

    async def to_its_end(self, work: Callable[[], T]) -> T:
        """Run blocking work in a thread. The attempt waits for it even if this task is cancelled."""
        self.writes.add(write := self.in_thread(work))
        write.add_done_callback(self._forget)
        return await asyncio.shield(write)

    def _forget(self, write: "asyncio.Future[Any]") -> None:
        self.writes.discard(write)
        if not write.cancelled():
            # If its task was cancelled, nothing else reads the error, and asyncio would log it as a fault.
            write.exception()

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
        self.timeouts.queue_expired()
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
        """Let the waiting new steps start, unless it is too soon."""
        journal = self._journal
        if journal.history.after_own_errors:
            if not self._at_rest():
                return inf
            journal.check_same_path()
        start_at = self._last_turn + _FAILURE_WAIT
        if journal.pending_endings and not self._at_rest() and perf_counter() < start_at:
            return start_at
        if journal.shared.replaying and not (self.running or self.turns.first()):
            await self.to_its_end(partial(journal.finalize_endings, None))
            journal.start_again_if_replaying()
        _allow(self.starting)
        return 0.0

    def _when_blocked(self, first: Turn) -> float:
        """Handle a next ending that cannot be given yet, because it is unstored or ahead of its order."""
        if self.turns.is_early(first):
            # Other tasks' running steps cannot lead to a step that only this ending's own task can reach.
            own = self._journal.history.first_unreached_is_in_same_task(first.step.digests)
            awaited = Awaited.TIME if self.running and not own else self._awaited()
            if awaited is Awaited.OUTSIDE and perf_counter() > self._last_turn + _ORDER_WAIT:
                self._out_of_order = True
            if awaited > (Awaited.OUTSIDE if self._out_of_order else Awaited.LOCK):
                return inf
            first = self.turns.instead_of(first)
            if first.ready:
                return self._give(first)
        stored = first.step.stored
        if stored is None or stored.ending != "abandoned":
            return inf
        # The step was abandoned in an earlier run, perhaps by a library's timeout, which has to expire again
        # in real time.
        if perf_counter() > (deadline := self._last_turn + min(stored.seconds, 60) + 2) and self._at_rest():
            self._journal.refuse(
                f"step {first.step.key.name!r} was cancelled by the job's own code in an earlier run, and is "
                "not in this one. Put back what cancelled it, or retry the job from that step."
            )
        return max(deadline, perf_counter() + LOOK_EVERY)

    def _cancel(self) -> float:
        """Deliver Cancelled to every unfinished step, once the job is at rest or its grace period is over."""
        cancellation = self._journal.cancellation
        if self.running or not self._at_rest():
            if perf_counter() < (overdue_at := cancellation.overdue_at(in_step=bool(self.running))):
                return overdue_at
            if self._journal.history.is_replaying and not self.running:
                return inf
        # The cancellation stays due until a step has raised it, since a step's function may swallow its
        # interruption.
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
        """End the job's tasks. The root is first, or it could catch the others' cancellation and go on."""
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
        for timer in self.timeouts.expired:
            timer.fire()
        return inf

    async def _safely(self, work: Callable[[], object]) -> None:
        await asyncio.wait([done := self.in_thread(work)])
        self._journal.stopped = self._journal.stopped or done.exception()

    def _awaited(self) -> Awaited:
        """What the job's own code waits for, besides steps."""
        ours = [self._tasks.root, *self.stepped]
        recent = perf_counter() < self._last_turn + _UNAWAITED_TASK_WAIT
        return self._tasks.awaited(self._tasks.all() if recent else ours, self.in_step)

    def _at_rest(self) -> bool:
        return self._awaited() <= Awaited.LOCK


def _allow(waiting: list[asyncio.Future[None]]) -> None:
    for future in waiting:
        if not future.done():
            future.set_result(None)
    waiting.clear()
