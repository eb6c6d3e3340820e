"""Running an async job's steps so that every run sees them end in the same order.

The job is given one ending at a time, and reacts to it fully before it gets the next. The first run works
this way too, so `gather`, `wait` and `TaskGroup` behave in a replay as they did then. The job's timeouts take
their turns in the same order. A step that waits stays pending, and the job is suspended once it has nothing
else to do.

This module is what the job's tasks call. `driver.py` makes the decisions.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from mainline_jobs.steps.cleanup import in_cleanup, is_cleanup
from mainline_jobs.steps.driver import Driver, JobCancelled
from mainline_jobs.steps.history import AmbiguousStep
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.steps.task_cancellation import TasksToCancel
from mainline_jobs.steps.turns import Turn
from mainline_jobs.steps.waiting import WaitSpec
from mainline_jobs.store.steps import Sort, StoredStep
from mainline_middleware import Cancelled
from mainline_middleware.awaited import suspended_frames
from mainline_middleware.tasks import JobTasks, Timer, watched

T = TypeVar("T")
Task = asyncio.Task[Any]


class Sequencer:
    def __init__(self, journal: Journal, tasks: JobTasks) -> None:
        self._journal = journal
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._driver = driver = Driver(journal, tasks)
        self.notice, self.in_thread, self.to_its_end = driver.notice, driver.in_thread, driver.to_its_end
        self._to_cancel: TasksToCancel | None = None
        self._finished = False
        tasks.observer = self
        journal.cancellation.delegate = self._will_deliver
        context = copy_context()
        context.run(watched.set, None)
        self._driving = context.run(self._loop.create_task, self._driver.drive())

    # What the job's tasks call.

    def made_in_cleanup(self) -> bool:
        """Whether the current task was created by clean-up code."""
        tasks = self._tasks
        return tasks.handled() is not None or any(is_cleanup(code, line) for code, line in tasks.made_at())

    def branch(self, sort: Sort, name: str) -> str:
        """Identify the next call by its task and its occurrence in that task, for its digests."""
        calls = self._driver.stepped.setdefault(_current_task(), Counter())
        calls[sort, name] += 1
        return f"{self._tasks.branch()}.{calls[sort, name]}"

    @asynccontextmanager
    async def step(
        self, sort: Sort, name: str, digests: Digests | None, cleaning_up: bool
    ) -> AsyncIterator[LiveStep]:
        """Wrap one call of a step. A cancellation of the task, or of the job, becomes the step's ending."""
        journal, task = self._journal, _current_task()
        key, handled = journal.number(sort, name), sys.exception() or self._tasks.handled()
        self._driver.in_step[task] = None
        self._driver.timeouts.final = False
        self.notice()
        try:
            await self._load(task)
            if journal.job.interruption is Cancelled:
                # Let the interrupt reach this task first, or the check below would clear it.
                await asyncio.sleep(0)
            self._check_running()
            try:
                step = journal.reach(key, digests, handled, must_decide=False)
            except AmbiguousStep:
                # Another task may yet reach the stored step, which would make this a new one.
                self._driver.ambiguous.append(rest := self._loop.create_future())
                await self._await(rest)
                step = journal.reach(key, digests, handled)
            if not (cleaning_up or step.ended) and self._to_cancel and self._to_cancel.take(task):
                await self.turn(turn := self._driver.turns.add(step, next(journal.order)))
                raise journal.cancelled(step, turn.position)
            if not cleaning_up:
                self._driver.cancellable.add(task)
            try:
                yield step
            except (asyncio.CancelledError, JobCancelled) as error:
                delivered = isinstance(error, JobCancelled) or (
                    task in self._driver.interrupted_steps and not task.uncancel()
                )
                self._driver.interrupted_steps.discard(task)
                journal.has_timed_out = True
                if self._driver.timeouts.final:
                    journal.final_errors.append(error)  # asyncio raises its TimeoutError from this.
                if self._is_ending() or (step.finished and not delivered):
                    raise
                turn = self._driver.turns.add(step, next(journal.order))
                if delivered:
                    await self.turn(turn)
                    raise journal.cancelled(step, turn.position) from None
                try:
                    await self.turn(turn)
                finally:  # The task may be cancelled again.
                    journal.add_pending(step, "abandoned", position=turn.position)
                raise
        except Cancelled:
            if self._to_cancel is None:
                self._to_cancel = TasksToCancel([one for one in self._tasks.all() if one is not task])
            self._to_cancel.take(task)
            raise
        finally:
            if task in self._driver.interrupted_steps:  # Its function has swallowed the interruption.
                self._driver.interrupted_steps.remove(task)
                task.uncancel()
            self._driver.cancellable.discard(task)
            del self._driver.in_step[task]
            self.notice()

    @asynccontextmanager
    async def running(self, step: LiveStep) -> AsyncIterator[None]:
        """Wrap a new step's work. Its tasks and timers are not followed, since a replay has none of them."""
        self._driver.starting.append(allowed := self._loop.create_future())
        await self._await(allowed)
        step.follows = list(self._journal.pending_endings.values())
        self._driver.running.add(task := _current_task())
        token = watched.set(None)
        try:
            self._check_running()
            yield
        finally:
            watched.reset(token)
            self._driver.running.discard(task)
            self.notice()

    def reserve(self, step: LiveStep, position: int | None) -> Turn:
        """Reserve an ending's turn while the ending is being stored."""
        return self._driver.turns.add(step, position, ready=False)

    async def turn(self, turn: Turn, write: "asyncio.Future[None] | None" = None) -> None:
        """Wait until the job is to be given this ending, and until `write` has stored it."""
        if write is None:
            turn.ready = True
        else:
            self._driver.writes.add(write)
            write.add_done_callback(partial(self._written, turn))
        await self._await(turn.future)

    async def replay(self, step: LiveStep, ended: StoredStep) -> None:
        """Wait for a stored ending's turn. If the job had cancelled the step, wait for it to do so again."""
        step.finished = True
        turn = self.reserve(step, ended.position)
        if ended.ending != "abandoned":
            return await self.turn(turn)
        try:
            await self._await(self._loop.create_future())
        except asyncio.CancelledError:
            if not self._is_ending():
                await self.turn(turn)
            raise

    async def wait(self, step: LiveStep, terms: WaitSpec) -> tuple[StoredStep, Turn]:
        """Return a wait's ending once it is over, and the turn that the caller must then await."""
        over = self._driver.waits.add(step, terms)
        try:
            return await self._await(over)
        except BaseException:
            if over.done() and not over.cancelled() and not over.exception():
                over.result()[1].future.cancel()
            raise
        finally:
            self._driver.waits.remove(step)

    # What the event loop reports.

    def takes(self, timer: Timer) -> bool:
        """A timer has expired. Returns whether the driver will fire it, in place of the event loop."""
        if self._finished or not (self._driver.in_step or timer in self._driver.timeouts.steps):
            return False
        self._driver.timeouts.expired.append(timer)
        self.notice()
        return True

    async def finish(self) -> None:
        """End the job's tasks. Running steps may finish and be stored, unless the job is interrupted."""
        self._finished = True
        self._driving.cancel()
        self._driver.loaded.set()
        # Only tasks that have reached a step, since any other may be serving the whole process.
        others = set(self._driver.stepped) - {_current_task()}
        try:
            await self._end(
                others, spare=self._driver.running if self._journal.job.interruption is None else set()
            )
        except asyncio.CancelledError:
            await self._end(others, spare=set())
            raise
        finally:
            self._tasks.observer, self._journal.cancellation.delegate = None, bool
        if self._journal.stopped is not None:
            raise self._journal.stopped

    async def _end(self, tasks: set[Task], spare: set[Task]) -> None:
        for task in tasks - spare:
            task.cancel()
        while unfinished := [one for one in (*tasks, *self._driver.writes, self._driving) if not one.done()]:
            await asyncio.wait(unfinished)

    # Helpers.

    async def _await(self, future: "asyncio.Future[T]") -> T:
        self._driver.in_step[task := _current_task()] = future
        self.notice()
        if self._finished:
            future.cancel()
        try:
            return await future
        finally:
            self._driver.in_step[task] = None

    async def _load(self, task: Task) -> None:
        """Wait for the stored steps to load.

        The first run had nothing to load, so its task could not be cancelled here. A cancellation is
        therefore postponed until the step has begun.
        """
        put_off = []
        while not self._driver.loaded.is_set():
            try:
                await self._driver.loaded.wait()
            except asyncio.CancelledError as error:
                task.uncancel()
                put_off = [error]
        for cancellation in put_off:
            task.cancel(*cancellation.args)

    def _written(self, turn: Turn, write: "asyncio.Future[None]") -> None:
        self._driver.writes.discard(write)
        turn.ready = write.exception() is None  # Otherwise the journal has stopped the run.
        self.notice()

    def _is_ending(self) -> bool:
        return (
            self._finished or self._journal.stopped is not None or self._journal.job.interruption is not None
        )

    def _check_running(self) -> None:
        """Raise what is ending the run. Other tasks than the root are cancelled, so asyncio logs no error."""
        try:
            self._journal.check_running()
        except BaseException:
            if _current_task() is self._tasks.root:
                raise
            raise asyncio.CancelledError from None
        if self._finished:
            raise asyncio.CancelledError

    def _will_deliver(self) -> bool:
        """Whether the job is in a step or in clean-up, and so needs no interrupt. Runs in another thread."""
        self._loop.call_soon_threadsafe(self.notice)
        try:
            tasks = self._tasks.all()
        except RuntimeError:  # The job is making tasks at this moment, so it is asked again later.
            return True
        return bool(self._driver.in_step) or any(
            in_cleanup(suspended_frames(task.get_coro())) for task in tasks
        )


def _current_task() -> Task:
    task = asyncio.current_task()
    assert task is not None
    return task
