"""Running an async job's steps so that every run sees them end in the same order.

The job is given one ending at a time, and reacts to it fully before it gets the next. That is so in the first
run too, so `gather`, `wait` and `TaskGroup` behave in a replay as they did then. The job's timeouts fire in
the same line. A step that must wait stays pending, and the job is suspended once it has nothing else to do.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mainline_jobs.steps.cleanup import in_cleanup, is_cleanup
from mainline_jobs.steps.history import Unsure
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.steps.open_waits import LOOK_EVERY, OpenWaits
from mainline_jobs.steps.timeouts import Timeouts
from mainline_jobs.steps.turns import Turn, Turns
from mainline_jobs.steps.untold import UntoldTasks
from mainline_jobs.steps.waiting import WaitTerms
from mainline_jobs.store.steps import Sort, StoredStep
from mainline_middleware import Cancelled
from mainline_middleware.awaited import Awaited, suspended_frames
from mainline_middleware.tasks import JobTasks, Timer, watched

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


class _JobCancelled(Exception):
    """Tells a step's task that the job's cancellation is to be raised at that step."""


class Sequencer:
    def __init__(self, journal: Journal, tasks: JobTasks) -> None:
        self._journal = journal
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._turns = Turns(journal)
        self._waits = OpenWaits(journal, self._turns, self.to_its_end)
        self._timeouts = Timeouts(journal, tasks, self._turns, self._waits)
        self._loaded = asyncio.Event()
        self._in_step: dict[Task, asyncio.Future[Any] | None] = {}  # Each with what it awaits from us.
        self._running: set[Task] = set()  # Those that are in a step's function, or in the database for it.
        self._stepped: WeakKeyDictionary[Task, Counter[tuple[Sort, str]]] = WeakKeyDictionary()
        self._to_tell: set[Task] = set()  # Those whose step would raise the job's cancellation.
        self._cut_short: set[Task] = set()  # Those whose running step it has interrupted.
        self._untold: UntoldTasks | None = None
        self._unsure: list[asyncio.Future[None]] = []
        self._starting: list[asyncio.Future[None]] = []
        self._writes: set[asyncio.Future[Any]] = set()
        self._last_turn = perf_counter()
        self._unwinding = self._finished = self._out_of_order = False
        self._changed = asyncio.Event()
        tasks.observer = self
        journal.cancellation.delegate = self._will_tell
        context = copy_context()
        context.run(watched.set, None)
        self._driver = context.run(self._loop.create_task, self._drive())

    # What the job's tasks call.

    def made_in_cleanup(self) -> bool:
        tasks = self._tasks
        return tasks.handled() is not None or any(is_cleanup(code, line) for code, line in tasks.made_at())

    def branch(self, sort: Sort, name: str) -> str:
        """The next call's place in its task, for its digests."""
        calls = self._stepped.setdefault(_current_task(), Counter())
        calls[sort, name] += 1
        return f"{self._tasks.branch()}.{calls[sort, name]}"

    @asynccontextmanager
    async def step(
        self, sort: Sort, name: str, digests: Digests | None, cleaning_up: bool
    ) -> AsyncIterator[LiveStep]:
        """Around one call. It turns a cancellation of the task, or of the job, into the step's ending."""
        journal, task = self._journal, _current_task()
        key, handled = journal.number(sort, name), sys.exception() or self._tasks.handled()
        self._in_step[task] = None
        self._timeouts.final = False
        self.notice()
        try:
            await self._load(task)
            if journal.job.interruption is Cancelled:
                await asyncio.sleep(0)  # It may not have reached the task yet, and the check would forget it.
            self._check_running()
            try:
                step = journal.reach(key, digests, handled, sure=False)
            except Unsure:
                # Another task may yet reach the stored step, which would make this a new one.
                self._unsure.append(rest := self._loop.create_future())
                await self._await(rest)
                step = journal.reach(key, digests, handled)
            if not (cleaning_up or step.ended) and self._untold and self._untold.take(task):
                await self.turn(turn := self._turns.add(step, next(journal.order)))
                raise journal.cancelled(step, turn.position)
            if not cleaning_up:
                self._to_tell.add(task)
            try:
                yield step
            except (asyncio.CancelledError, _JobCancelled) as error:
                told = isinstance(error, _JobCancelled) or (task in self._cut_short and not task.uncancel())
                self._cut_short.discard(task)
                journal.has_timed_out = True
                if self._timeouts.final:
                    journal.final_errors.append(error)  # asyncio raises its TimeoutError from this.
                if self._is_ending() or (step.finished and not told):
                    raise
                turn = self._turns.add(step, next(journal.order))
                if told:
                    await self.turn(turn)
                    raise journal.cancelled(step, turn.position) from None
                try:
                    await self.turn(turn)
                finally:  # The task may be cancelled again.
                    journal.hold(step, "abandoned", position=turn.position)
                raise
        except Cancelled:
            if self._untold is None:
                self._untold = UntoldTasks([one for one in self._tasks.all() if one is not task])
            self._untold.take(task)
            raise
        finally:
            if task in self._cut_short:  # Its function has swallowed the interruption.
                self._cut_short.remove(task)
                task.uncancel()
            self._to_tell.discard(task)
            del self._in_step[task]
            self.notice()

    @asynccontextmanager
    async def running(self, step: LiveStep) -> AsyncIterator[None]:
        """Around a new step's work, which is not the job's own code, since a replay leaves it out."""
        self._starting.append(allowed := self._loop.create_future())
        await self._await(allowed)
        step.follows = list(self._journal.unsettled.values())
        self._running.add(task := _current_task())
        token = watched.set(None)
        try:
            self._check_running()
            yield
        finally:
            watched.reset(token)
            self._running.discard(task)
            self.notice()

    def reserve(self, step: LiveStep, position: int | None) -> Turn:
        """Keep an ending's place in line while it is being stored."""
        return self._turns.add(step, position, ready=False)

    async def turn(self, turn: Turn, write: "asyncio.Future[None] | None" = None) -> None:
        """Wait until the job is to be given this ending, and until `write` has stored it."""
        if write is None:
            turn.ready = True
        else:
            self._writes.add(write)
            write.add_done_callback(partial(self._written, turn))
        await self._await(turn.future)

    async def replay(self, step: LiveStep, ended: StoredStep) -> None:
        """Wait for a stored ending's turn. A step that the job had abandoned waits to be abandoned again."""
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

    async def wait(self, step: LiveStep, terms: WaitTerms) -> tuple[StoredStep, Turn]:
        """Until a wait is over. Returns its ending, which has yet to have its turn."""
        over = self._waits.add(step, terms)
        try:
            return await self._await(over)
        except BaseException:
            if over.done() and not over.cancelled() and not over.exception():
                over.result()[1].future.cancel()
            raise
        finally:
            self._waits.remove(step)

    def in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self._journal.database.in_thread(work, since=inf)  # The journal has its own patience.

    async def to_its_end(self, work: Callable[[], T]) -> T:
        """Blocking work that the attempt waits for, even if this task is cancelled."""
        self._writes.add(write := self.in_thread(work))
        write.add_done_callback(self._writes.discard)
        return await asyncio.shield(write)

    # What the event loop reports.

    def notice(self) -> None:
        self._changed.set()

    def takes(self, timer: Timer) -> bool:
        if self._finished or not (self._in_step or timer in self._timeouts.steps):
            return False
        self._timeouts.rung.append(timer)
        self.notice()
        return True

    async def finish(self) -> None:
        """Steps that are running get stored, unless the job is interrupted. The rest are cancelled."""
        self._finished = True
        self._driver.cancel()
        self._loaded.set()
        # Not every task: one that has never reached a step may be serving the whole process.
        others = set(self._stepped) - {_current_task()}
        try:
            await self._end(others, spare=self._running if self._journal.job.interruption is None else set())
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
        while unfinished := [one for one in (*tasks, *self._writes, self._driver) if not one.done()]:
            await asyncio.wait(unfinished)

    # The driver, which decides what happens next whenever the job's own code has come to rest.

    async def _drive(self) -> None:
        journal = self._journal
        if not journal.loaded:
            await self._safely(journal.load)
        self._loaded.set()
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
            if self._in_step and not self._running:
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
        if self._in_step:
            self._timeouts.adopt()
        self._timeouts.line_up()
        first = self._turns.first()
        if first and first.ready and not self._turns.is_early(first):
            return self._give(first)
        if self._unsure and self._at_rest():
            _allow(self._unsure)
            return 0.0
        self._starting = [one for one in self._starting if not one.done()]
        if journal.cancellation.due and self._to_tell and not (self._starting and journal.history.behind):
            if first is None:
                return self._cancel()
        elif self._starting:
            return await self._start()
        if first is not None:
            return self._when_blocked(first)
        return await self._look() if self._waits.by_step else inf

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
        if journal.unsettled and not self._at_rest() and perf_counter() < held_until:
            return held_until
        if journal.shared.replaying and not (self._running or self._turns.first()):
            await self.to_its_end(partial(journal.go_on, None))
            journal.start_again_if_replaying()
        _allow(self._starting)
        return 0.0

    def _when_blocked(self, first: Turn) -> float:
        if self._turns.is_early(first):
            # Other tasks' running steps cannot lead to a step that only this ending's own task can reach.
            own = self._journal.history.first_unreached_is_behind(first.step.digests)
            awaited = Awaited.TIME if self._running and not own else self._awaited()
            if awaited is Awaited.OUTSIDE and perf_counter() > self._last_turn + _ORDER_PATIENCE:
                self._out_of_order = True
            if awaited > (Awaited.OUTSIDE if self._out_of_order else Awaited.LOCK):
                return inf
            first = self._turns.instead_of(first)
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
        if self._running or not self._at_rest():
            if perf_counter() < (overdue_at := cancellation.overdue_at(in_step=bool(self._running))):
                return overdue_at
            if self._journal.history.behind and not self._running:
                return inf
        # It stays due until one of them has raised it, since a step's function may swallow its interruption.
        told = [task for task in self._in_step if task in self._to_tell and self._tell(task)]
        self._to_tell.difference_update(told)
        return 0.0 if told else inf

    def _tell(self, task: Task) -> bool:
        if task in self._running:
            self._cut_short.add(task)
            return task.cancel()
        if (awaited := self._in_step[task]) is None or awaited.done():
            return False
        awaited.set_exception(_JobCancelled())
        return True

    async def _look(self) -> float:
        """Ask the database about the waits, and suspend the job if they are all that is left."""
        journal = self._journal
        awaited = Awaited.TIME if self._running else self._awaited()
        at_rest = awaited <= Awaited.LOCK
        if not at_rest and journal.history.first_unreached() is not None:
            return inf
        if not at_rest and perf_counter() < self._waits.look_at:
            return self._waits.look_at
        self._timeouts.update_waits(suspending=at_rest)
        if not (steps := self._waits.pending()):
            return inf
        self._changed.clear()
        delay = await self._waits.look(steps)
        if at_rest and delay is not None and not self._changed.is_set():
            if awaited is Awaited.LOCK:
                waited = min(step.stored.seconds if step.stored else 0 for step in steps)
                delay = min(delay, max(_LOCK_RECHECK, timedelta(seconds=waited)))
            await self.to_its_end(partial(journal.suspend, delay, steps))
        return 0.0

    def _unwind(self) -> float:
        """The job's first task goes first, or it could carry on from its other tasks' cancellation."""
        root, stopped = self._tasks.root, self._journal.stopped
        if self._unwinding or stopped is None:
            for awaited in self._in_step.values():
                if awaited is not None:
                    awaited.cancel()
        elif (awaited := self._in_step.get(root)) is not None and not awaited.done():
            self._unwinding = True
            awaited.set_exception(stopped)
            return 0.0
        elif root not in self._in_step and self._at_rest():
            self._unwinding = True
            root.cancel()
            return 0.0
        for timer in self._timeouts.rung:
            timer.fire()
        return inf

    # Helpers.

    async def _await(self, future: "asyncio.Future[T]") -> T:
        self._in_step[task := _current_task()] = future
        self.notice()
        if self._finished:
            future.cancel()
        try:
            return await future
        finally:
            self._in_step[task] = None

    async def _load(self, task: Task) -> None:
        """Put off a cancellation until the step has begun, as in the first run, which loaded nothing."""
        put_off = []
        while not self._loaded.is_set():
            try:
                await self._loaded.wait()
            except asyncio.CancelledError as error:
                task.uncancel()
                put_off = [error]
        for cancellation in put_off:
            task.cancel(*cancellation.args)

    def _written(self, turn: Turn, write: "asyncio.Future[None]") -> None:
        self._writes.discard(write)
        turn.ready = write.exception() is None  # Otherwise the journal has stopped the run.
        self.notice()

    async def _safely(self, work: Callable[[], object]) -> None:
        await asyncio.wait([done := self.in_thread(work)])
        self._journal.stopped = self._journal.stopped or done.exception()

    def _awaited(self) -> Awaited:
        """What the job's own code waits for, besides steps."""
        ours = [self._tasks.root, *self._stepped]
        recent = perf_counter() < self._last_turn + _LOOSE_TASKS
        return self._tasks.awaited(self._tasks.all() if recent else ours, self._in_step)

    def _at_rest(self) -> bool:
        return self._awaited() <= Awaited.LOCK

    def _is_ending(self) -> bool:
        return (
            self._finished or self._journal.stopped is not None or self._journal.job.interruption is not None
        )

    def _check_running(self) -> None:
        """Any task but the job's first is just cancelled, so that asyncio does not log an error for it."""
        try:
            self._journal.check_running()
        except BaseException:
            if _current_task() is self._tasks.root:
                raise
            raise asyncio.CancelledError from None
        if self._finished:
            raise asyncio.CancelledError

    def _will_tell(self) -> bool:
        """Called from another thread. A cancelled job is not interrupted while it has steps or clean-up."""
        self._loop.call_soon_threadsafe(self.notice)
        try:
            tasks = self._tasks.all()
        except RuntimeError:  # The job is making tasks at this moment, so it is asked again later.
            return True
        return bool(self._in_step) or any(in_cleanup(suspended_frames(task.get_coro())) for task in tasks)


def _allow(waiting: list[asyncio.Future[None]]) -> None:
    for future in waiting:
        if not future.done():
            future.set_result(None)
    waiting.clear()


def _current_task() -> Task:
    task = asyncio.current_task()
    assert task is not None
    return task
