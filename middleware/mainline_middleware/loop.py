"""The process's one event loop, and the watch for a coroutine that blocks it.

There is one loop because a module's async engine or client belongs to the loop that first used it.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from .fibers import Fiber, resumed
from .interrupt_delivery import running_frame
from .logs import safe_logger
from .native import ThreadLatch, native, native_sleep, under_gevent
from .tasks import ReportingLoop, watched
from .thread_pool import ThreadPool, call_and_clean_up, fulfil

logger = safe_logger(__name__)

# The loop is blocked once one task has held it for this many seconds.
_BLOCKED_AFTER = 1.0
_LOOK_EVERY = 0.25
# For each queue's `to_thread`: as many as asyncio gives a whole loop.
_THREADS = min(32, (os.cpu_count() or 1) + 4)


class Owner(NamedTuple):
    """The job that a task works for. The tasks that it creates inherit this."""

    queue: str
    name: object


owner: ContextVar[Owner | None] = ContextVar("mainline_task_owner", default=None)

# Each may wrap a call that a task is passing to one of its queue's threads. It runs in the task's context.
around_thread_call: list[Callable[[Callable[[], Any]], Callable[[], Any]]] = []

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By pid: a forked child has not got the loop's thread.
_this_thread = threading.local()


def shared_loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        made = ThreadLatch()
        # It is a real thread under gevent too, because asyncio allows one running loop to a thread.
        native("start_new_thread")(_run_loop, (made,))
        made.wait()
        if pid not in _loops:
            raise RuntimeError("Cannot start the event loop for async actors. Is the process out of files?")
    return _loops[pid]


def running_for(loop: asyncio.AbstractEventLoop) -> object:
    """The job, or else the task, whose code the loop is running at this moment. Any thread may ask."""
    return (task := asyncio.current_task(loop)) and _name_of(task)


def stand_aside() -> AbstractContextManager[None]:
    """For a wait on other jobs. If the caller has one of `to_thread`'s few threads, they get another."""
    pool: ThreadPool | None = getattr(_this_thread, "pool", None)
    return nullcontext() if pool is None else pool.one_more()


def _name_of(task: asyncio.Task[Any]) -> object:
    working_for: Owner | None = getattr(task, "owner", None)
    return task if working_for is None else working_for.name


def _run_loop(made: ThreadLatch) -> None:
    try:
        # It is made here because gevent ties a selector to the thread that makes it.
        loop = _GreenletLoop() if under_gevent() else ReportingLoop()
        loop.set_default_executor(_GreenletExecutor() if under_gevent() else _QueueExecutors())
        watch = _Watch(loop)
        first = _loops.setdefault(os.getpid(), loop) is loop
    finally:
        made.open()
    if first:
        native("start_new_thread")(watch.run, ())
    while first:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.warning("A task that a job started tried to exit; the event loop goes on.")
    loop.close()


class _GreenletLoop(ReportingLoop):
    """Under gevent, an executor's threads are greenlets in the loop's own thread.

    From Python 3.13, asyncio takes them for the loop itself, and would not wake it for their results.
    """

    def __init__(self) -> None:
        from gevent import getcurrent

        self._current, self._own = getcurrent, getcurrent()
        super().__init__()

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        schedule = super().call_soon if self._current() is self._own else self.call_soon_threadsafe
        return schedule(callback, *args, context=context)


class _Watch:
    """Logs the job that blocks the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread: int = native("get_ident")()
        self._greenlet: Any = None
        if under_gevent():
            from gevent import getcurrent

            self._greenlet = getcurrent()
        loop.set_task_factory(self._create_task)

    def _create_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        # On the task itself. A weak dictionary would keep it for ever, since its job's error leads back to
        # it.
        task.owner = owner.get()  # type: ignore[attr-defined]
        if (tasks := watched.get()) is not None:
            tasks.note_task(task)
        return task

    def run(self) -> None:
        while True:
            native_sleep(_LOOK_EVERY)
            if (holder := self._holder()) is not None:
                self._follow(holder)

    def _holder(self) -> asyncio.Task[Any] | Fiber | None:
        return asyncio.current_task(self._loop) or resumed.get(self._thread)

    def _follow(self, holder: asyncio.Task[Any] | Fiber) -> None:
        turned: list[None] = []
        self._loop.call_soon_threadsafe(turned.append, None)

        def holds_loop() -> bool:
            return not turned and self._holder() is holder

        # Looks are counted, not seconds, so that a process that was frozen blames nobody when it wakes.
        for _ in range(round(_BLOCKED_AFTER / _LOOK_EVERY)):
            native_sleep(_LOOK_EVERY)
            if not holds_loop():
                return
        self._report(holder.name if isinstance(holder, Fiber) else _name_of(holder))
        while holds_loop():
            native_sleep(_LOOK_EVERY)

    def _report(self, name: object) -> None:
        # Under gevent, a blocking call switches away from the loop's greenlet, which keeps the frame.
        frame = getattr(self._greenlet, "gr_frame", None) or running_frame(self._thread)
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("gevent."):
            frame = frame.f_back
        logger.warning(
            "%r has blocked the event loop for %g s, at %s. Every async job in this process waits for it. "
            "Move the blocking call to asyncio.to_thread, or give each queue processes of its own with "
            "`worker --processes`.",
            name,
            _BLOCKED_AFTER,
            "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}",
        )


class _ExecutorThreads(ThreadPool):
    def on_start(self) -> None:
        _this_thread.pool = self


class _QueueExecutors(ThreadPoolExecutor):
    """For `to_thread` and DNS: a pool for each queue, so that no queue waits for another's threads."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[str, ThreadPool] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        queue = "" if (working_for := owner.get()) is None else working_for.queue
        if queue not in self._pools:
            self._pools[queue] = _ExecutorThreads(f"{queue}-asyncio", _THREADS)
        call: Callable[[], Any] = partial(fn, *args, **kwargs)
        for wrap in around_thread_call:
            call = wrap(call)
        return self._pools[queue].submit(partial(call_and_clean_up, call))


class _GreenletExecutor(ThreadPoolExecutor):
    """The same under gevent, with a greenlet for each call. A pool's idle ones would hang the exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        from gevent import spawn

        future: Future[Any] = Future()
        spawn(fulfil, future, partial(fn, *args, **kwargs))
        return future
