"""Async actors: an event loop for each queue, and a job's thread waiting on its task."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from dramatiq.asyncio import async_to_sync

from .native import native, under_gevent

logger = logging.getLogger(__name__)

AsyncFunction = Callable[..., Coroutine[Any, Any, object]]

_DRAMATIQ_ADAPTER = async_to_sync(asyncio.sleep).__code__
# A thread that waits on a lock receives no interrupt, so a direct call comes up for one this often.
_INTERRUPT_CHECK = 0.05

_loops: dict[str, asyncio.AbstractEventLoop] = {}
os.register_at_fork(after_in_child=_loops.clear)


def coroutine_function(fn: Any) -> AsyncFunction | None:
    """The `async def` behind an actor's function, which Dramatiq has wrapped for its one shared loop."""
    return fn.__wrapped__ if getattr(fn, "__code__", None) is _DRAMATIQ_ADAPTER else None


def call_directly(queue: str, fn: AsyncFunction, /, *args: Any, **kwargs: Any) -> object:
    """Return the result to ordinary code, and something to await to a coroutine, which must not block."""
    if asyncio._get_running_loop() is not None:
        return fn(*args, **kwargs)
    task = Task(queue, partial(fn, *args, **kwargs))
    try:
        task.start()
        while not task.wait(_INTERRUPT_CHECK):
            pass
    except BaseException:
        task.cancel()
        task.wait()
        raise
    return task.result()


class Task:
    """One coroutine on its queue's loop, in a copy of the context of the thread that starts it."""

    def __init__(self, queue: str, call: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._loop = _loop_for(queue)
        self._call = call
        self._task: asyncio.Task[None] | None = None
        self._cancelled = False
        self._result: object = None
        self._error: BaseException | None = asyncio.CancelledError()  # Stays if it never gets to start.
        self._done = _GreenletLatch() if under_gevent() else _ThreadLatch()
        self.wait = self._done.wait

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._start)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def result(self) -> object:
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # Or its traceback would keep the job's frames alive in a cycle.

    def _start(self) -> None:
        if not self._cancelled:
            self._task = self._loop.create_task(self._run())
            self._task.add_done_callback(lambda _: self._done.open())

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif not self._cancelled:
            self._cancelled = True
            self._done.open()

    async def _run(self) -> None:
        try:
            self._result = await self._call()
            self._error = None
        except BaseException as error:  # asyncio would let SystemExit stop the loop.
            self._error = error


class _ThreadLatch:
    def __init__(self) -> None:
        self._lock = native("allocate_lock")()
        self._lock.acquire()
        self._open = False

    def open(self) -> None:
        self._open = True
        self._lock.release()

    def wait(self, timeout: float = -1) -> bool:
        return self._open or self._lock.acquire(timeout=timeout)


class _GreenletLatch:
    """Opened from the loop's real thread, which may touch the hub only through an async watcher."""

    def __init__(self) -> None:
        from gevent import get_hub
        from gevent.event import Event

        self._event = Event()
        self._watcher = get_hub().loop.async_()
        self._watcher.start(self._opened)

    def open(self) -> None:
        self._watcher.send()

    def _opened(self) -> None:
        self._watcher.close()
        self._event.set()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self._event.wait(timeout))


class _GreenletExecutor(ThreadPoolExecutor):
    """For `to_thread` and DNS. A pool's greenlets, in another thread's hub, would hang the process's exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        from gevent import spawn

        future: Future[Any] = Future()
        loop = asyncio.get_running_loop()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)
                # Python 3.13 takes this greenlet for the loop itself, and does not wake it.
                loop.call_soon_threadsafe(lambda: None)

        spawn(run)
        return future


def _loop_for(queue: str) -> asyncio.AbstractEventLoop:
    if queue not in _loops:
        made = _ThreadLatch()
        # A real thread under gevent too: asyncio allows one running loop to a thread.
        native("start_new_thread")(_run_loop, (queue, made))
        made.wait()
        if queue not in _loops:
            raise RuntimeError(
                f"Cannot start an event loop for queue {queue!r}. Is the process out of files?"
            )
    return _loops[queue]


def _run_loop(queue: str, made: _ThreadLatch) -> None:
    try:
        loop = asyncio.new_event_loop()  # Here, since gevent ties a selector to the thread that makes it.
        if under_gevent():
            loop.set_default_executor(_GreenletExecutor())
        first = _loops.setdefault(queue, loop) is loop
    finally:
        made.open()
    while first:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.warning("A task that a job started tried to exit; the loop of queue %r goes on.", queue)
    loop.close()
