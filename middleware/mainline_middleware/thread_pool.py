"""Threads that start when work needs them, and end when they have been idle for a while."""

import heapq
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

# A thread ends after this many seconds without work.
IDLE = 10.0

T = TypeVar("T")
Work = Callable[[], object]

# Hooks that a thread calls after each call that it makes for an async job. They release what the call left in
# thread-locals, such as a database connection.
after_thread_call: set[Callable[[], None]] = set()


class _Thread:
    def __init__(self, number: int, work: Work) -> None:
        self.number = number
        self.work: Work | None = work
        self.wakeup = threading.Lock()  # Released to wake the thread.
        self.wakeup.acquire()


class ThreadPool:
    """A pool of up to `most` threads. Work goes to the most recently used, so that spare ones idle and end.

    A subclass may override `on_start` and `on_end`, which run in each thread.
    """

    def __init__(self, name: str, most: int) -> None:
        self.name = name
        self.most = most
        self._lock = threading.Lock()
        self._count = 0
        self._free_numbers: list[int] = []  # A heap, so that the threads' names count up from 1.
        self._idle: dict[_Thread, None] = {}  # An ordered set.
        self._backlog: deque[Work] = deque()
        self._closed = False

    def __len__(self) -> int:
        return self._count

    @property
    def has_idle_thread(self) -> bool:
        return bool(self._idle)

    def run(self, work: Work) -> None:
        """Run `work` in a thread, or queue it if all are busy. `work` must catch its own errors.

        Raises RuntimeError if the operating system refuses a new thread.
        """
        with self._lock:
            if self._idle:
                thread, _ = self._idle.popitem()
                thread.work = work
                thread.wakeup.release()
                return
            if self._count >= self.most:
                self._backlog.append(work)
                return
            self._count += 1
            thread = _Thread(heapq.heappop(self._free_numbers) if self._free_numbers else self._count, work)
        name = f"{self.name}-{thread.number}"
        try:
            threading.Thread(target=self._run_thread, args=[thread], name=name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self._remove(thread)
            raise

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.run(partial(call_into_future, future, call))
        return future

    @contextmanager
    def extra_thread(self) -> Iterator[None]:
        """Allow one more thread during the block, in which the caller waits for other work in the pool."""
        with self._lock:
            self.most += 1
            work = self._backlog.popleft() if self._backlog else None
        try:
            if work is not None:
                try:
                    self.run(work)
                # The operating system refused a thread, so the work stays first in the backlog.
                except RuntimeError:
                    self._backlog.appendleft(work)
            yield
        finally:
            with self._lock:
                self.most -= 1

    def close(self) -> None:
        """End each thread as soon as it has no work."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.popitem()[0].wakeup.release()

    def on_start(self) -> None:
        pass

    def on_end(self) -> None:
        pass

    def may_end(self) -> bool:
        """Whether an idle thread ends before the pool is closed."""
        return True

    def _run_thread(self, thread: _Thread) -> None:
        self.on_start()
        while True:
            # Only an exception that other code has thrown into this thread gets this far.
            with suppress(BaseException):
                while work := thread.work or self._wait(thread):
                    work()
                    thread.work = work = None
                break
        try:
            self.on_end()
        finally:
            with self._lock:
                self._remove(thread)
                # Work that arrived while this thread was ending was queued, and there may be no other thread
                # to take it.
                left_over = self._backlog.popleft() if self._backlog else None
            if left_over is not None:
                self.run(left_over)

    def _wait(self, thread: _Thread) -> Work | None:
        """The thread's next work, or None if it is to end."""
        while thread.work is None:
            with self._lock:
                if self._backlog:
                    thread.work = self._backlog.popleft()
                if thread.work is not None or self._closed:
                    break
                self._idle[thread] = None
            if not thread.wakeup.acquire(timeout=IDLE):
                with self._lock:
                    self._idle.pop(thread, None)
                thread.wakeup.acquire(blocking=False)  # It may have been released just as the wait timed out.
                if self.may_end():
                    break
        return thread.work

    def _remove(self, thread: _Thread) -> None:
        self._count -= 1
        heapq.heappush(self._free_numbers, thread.number)


def call_and_clean_up(call: Callable[[], T]) -> T:
    try:
        return call()
    finally:
        for clean_up in after_thread_call:
            clean_up()


def call_into_future(future: Future[T], call: Callable[[], T]) -> None:
    """Give `future` the call's result or error, unless it has been cancelled."""
    if not future.done() and future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # The error's traceback has this frame, and would make a cycle of them.
