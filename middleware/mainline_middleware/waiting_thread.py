"""Lets an async job make blocking calls on the thread that it already holds for its layers."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

from .thread_pool import call_into_future


class WaitingThread(Executor):
    """An executor that runs its calls in the thread that is waiting for the job's coroutine.

    The calls therefore see the thread-locals that the job's layers set. Django's ORM calls use it.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put(partial(call_into_future, future, partial(fn, *args, **kwargs)))
        return future

    def open(self) -> None:
        self._calls.put(None)

    def wait(self) -> None:
        while call := self._calls.get():
            call()


# This is set in an async job's tasks. It is None if the job holds no thread, or under gevent.
waiting_thread: ContextVar[WaitingThread | None] = ContextVar("mainline_waiting_thread", default=None)
