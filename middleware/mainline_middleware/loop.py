"""The process's event loop, its thread pools, and the monitor that reports a job which blocks it.

All queues share one loop, because a module-level async engine or client belongs to the loop that first used
it.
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

from . import redaction
from .fibers import Fiber, resumed
from .interrupt_delivery import running_frame
from .logs import safe_logger
from .native import ThreadLatch, native, native_sleep, under_gevent
from .tasks import ReportingLoop, watched
from .thread_pool import ThreadPool, call_and_clean_up, call_into_future

logger = safe_logger(__name__)

# The loop is blocked once one task has held it for this many seconds.
_BLOCKED_AFTER = 1.0
_CHECK_EVERY = 0.25
# The size of each queue's pool for `to_thread`. It is what asyncio gives a whole loop.
_THREADS = min(32, (os.cpu_count() or 1) + 4)


class Owner(NamedTuple):
    """The job that a task works for. The tasks that it creates inherit this."""

    queue: str
    name: object


owner: ContextVar[Owner | None] = ContextVar("mainline_task_owner", default=None)

# Hooks that wrap each call that a task passes to its queue's threads. A hook runs in the task's context.
around_thread_call: list[Callable[[Callable[[], Any]], Callable[[], Any]]] = []

# Keyed by pid, because a forked child does not inherit the loop's thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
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
    """Return the job whose code the loop is running now, or the task if it has no job. Any thread may ask."""
    return (task := asyncio.current_task(loop)) and _name_of(task)


def allow_extra_thread() -> AbstractContextManager[None]:
    """Wrap a wait for other jobs. If the caller is a `to_thread` thread, its pool grows by one meanwhile.

    Otherwise the waiters could fill the pool, and keep out the jobs that they are waiting for.
    """
    pool: ThreadPool | None = getattr(_this_thread, "pool", None)
    return nullcontext() if pool is None else pool.extra_thread()


def _name_of(task: asyncio.Task[Any]) -> object:
    working_for: Owner | None = getattr(task, "owner", None)
    return task if working_for is None else working_for.name


def _run_loop(made: ThreadLatch) -> None:
    try:
        # It is made here because gevent ties a selector to the thread that makes it.
        loop = _GreenletLoop() if under_gevent() else _Loop()
        loop.set_default_executor(_GreenletExecutor() if under_gevent() else _QueueExecutors())
        monitor = _BlockingMonitor(loop)
        first = _loops.setdefault(os.getpid(), loop) is loop
    finally:
        made.open()
    if first:
        native("start_new_thread")(monitor.run, ())
    while first:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.warning("A task that a job started tried to exit; the event loop goes on.")
    loop.close()


class _Loop(ReportingLoop):
    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Mask asyncio's report of a task's unretrieved error, which it may log long after the job ended."""
        task = context.get("future")
        job = getattr(getattr(task, "owner", None), "name", None)
        if not hasattr(getattr(job, "message", None), "mask"):
            return super().default_exception_handler(context)
        token = redaction.running.set(job)
        try:
            super().default_exception_handler(context | {"future": redaction.redacted(repr(task))})
        finally:
            redaction.running.reset(token)


class _GreenletLoop(_Loop):
    """The loop under gevent, where an executor's threads are greenlets in the loop's own thread.

    From Python 3.13, asyncio mistakes them for the loop itself, and would not wake the loop for their
    results.
    """

    def __init__(self) -> None:
        from gevent import getcurrent

        self._current, self._own = getcurrent, getcurrent()
        super().__init__()

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        schedule = super().call_soon if self._current() is self._own else self.call_soon_threadsafe
        return schedule(callback, *args, context=context)


class _BlockingMonitor:
    """Logs the job that blocks the loop. It also tags each new task with its job, in order to name it."""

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
        # This is stored on the task. A weak dictionary would never drop the entry, because a job's error
        # refers back to its task.
        task.owner = owner.get()  # type: ignore[attr-defined]
        if (tasks := watched.get()) is not None:
            tasks.note_task(task)
        return task

    def run(self) -> None:
        while True:
            native_sleep(_CHECK_EVERY)
            if (running := self._running()) is not None:
                self._report_if_blocking(running)

    def _running(self) -> asyncio.Task[Any] | Fiber | None:
        return asyncio.current_task(self._loop) or resumed.get(self._thread)

    def _report_if_blocking(self, running: asyncio.Task[Any] | Fiber) -> None:
        loop_ran: list[None] = []
        self._loop.call_soon_threadsafe(loop_ran.append, None)

        def still_blocking() -> bool:
            return not loop_ran and self._running() is running

        # We count checks and not seconds, so that a process that was suspended blames no job when it resumes.
        for _ in range(round(_BLOCKED_AFTER / _CHECK_EVERY)):
            native_sleep(_CHECK_EVERY)
            if not still_blocking():
                return
        self._report(running.name if isinstance(running, Fiber) else _name_of(running))
        while still_blocking():
            native_sleep(_CHECK_EVERY)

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
    """The executor under gevent, with a new greenlet for each call. Idle pooled ones would hang the exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        from gevent import spawn

        future: Future[Any] = Future()
        spawn(call_into_future, future, partial(fn, *args, **kwargs))
        return future
