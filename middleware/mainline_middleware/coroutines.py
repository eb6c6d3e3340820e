"""Async actors: a job's thread or fiber waits while its coroutine runs on the process's event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any

from dramatiq.asyncio import async_to_sync

from .fibers import current_fiber
from .loop import Owner, owner, shared_loop
from .native import GreenletLatch, ThreadLatch, under_gevent
from .tasks import JobTasks, watched
from .waiting_thread import WaitingThread, waiting_thread

AsyncFunction = Callable[..., Coroutine[Any, Any, object]]

_DRAMATIQ_ADAPTER = async_to_sync(asyncio.sleep).__code__
# A thread that is blocked on a lock cannot receive an interrupt, so a direct call of an async actor wakes
# this often, in seconds.
_INTERRUPT_CHECK = 0.05


def coroutine_function(fn: Any) -> AsyncFunction | None:
    """Return the `async def` that Dramatiq has wrapped as an actor's function, or None for a blocking one."""
    return fn.__wrapped__ if getattr(fn, "__code__", None) is _DRAMATIQ_ADAPTER else None


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Task:
    """Runs one coroutine on the shared loop, in a copy of the starting thread's context.

    `name` identifies it in the warning about a blocked loop. With `lend_thread`, the waiting thread makes
    blocking calls for the coroutine (see `WaitingThread`), so that thread must never be interrupted.
    """

    def __init__(
        self,
        queue: str,
        name: object,
        call: Callable[[], Coroutine[Any, Any, object]],
        *,
        lend_thread: bool = False,
    ) -> None:
        self._loop = shared_loop()
        self._owner = Owner(queue, name)
        self._call = call
        self._task: asyncio.Task[None] | None = None
        self._cancelled = False
        self._result: object = None
        # This remains the outcome if the task is cancelled before it starts.
        self._error: BaseException | None = asyncio.CancelledError()
        self._fiber = current_fiber()
        self._thread = WaitingThread() if lend_thread and self._fiber is None and not under_gevent() else None
        if self._fiber is None:
            latch = self._thread or (GreenletLatch() if under_gevent() else ThreadLatch())
            self.wait: Callable[..., object] = latch.wait
            self._ended: Callable[..., None] = lambda *_: latch.open()
        else:
            self.wait, self._ended = self._fiber.suspend, self._fiber.resume

    def start(self) -> None:
        context = copy_context()
        context.run(owner.set, self._owner)
        context.run(watched.set, None)
        if self._thread is not None:
            context.run(waiting_thread.set, self._thread)
        if self._fiber is None:
            self._loop.call_soon_threadsafe(self._start, context=context)
        else:
            context.run(self._start)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def run(self) -> object:
        """Start the coroutine and wait for its result. If the waiting thread is interrupted, cancel it."""
        try:
            self.start()
            while not self.wait(_INTERRUPT_CHECK):
                pass
        except BaseException:
            self.cancel()
            self.wait()
            raise
        return self.result()

    def result(self) -> object:
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            # Otherwise the traceback would keep the job's frames alive in a reference cycle.
            self._error = None

    def _start(self) -> None:
        if not self._cancelled:
            self._task = self._loop.create_task(self._run())
            self._task.add_done_callback(self._ended)

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif not self._cancelled:
            self._cancelled = True
            self._ended()

    async def _run(self) -> None:
        watched.set(tasks := JobTasks(asyncio.current_task()))
        try:
            try:
                self._result = await self._call()
            finally:
                if tasks.observer is not None:
                    await tasks.observer.finish()
            self._error = None
        except BaseException as error:  # asyncio would let SystemExit stop the loop.
            self._error = error
        # This breaks a reference cycle, which would leave every job for the garbage collector to free.
        watched.set(None)
