"""The thread that an async job holds for its layers, put to use while it waits for the job's coroutine."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

from .thread_pool import fulfil


class WaitingThread(Executor):
    """A latch whose waiter makes the calls that are submitted, which so see the layers' thread-locals."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put(partial(fulfil, future, partial(fn, *args, **kwargs)))
        return future

    def open(self) -> None:
        self._calls.put(None)

    def wait(self) -> None:
        while call := self._calls.get():
            call()


# In an async job's tasks. It is None if the job holds no thread, or under gevent.
waiting_thread: ContextVar[WaitingThread | None] = ContextVar("mainline_waiting_thread", default=None)
