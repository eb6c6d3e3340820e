"""Threads that start when work needs them, and end when they have been idle for a while."""

import heapq
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

# A thread ends after so many seconds without work.
IDLE = 10.0

T = TypeVar("T")
Work = Callable[[], object]

# Called in a thread after each call that it makes for an async job, to release what is kept in thread-locals.
after_thread_call: set[Callable[[], None]] = set()


class _Member:
    def __init__(self, number: int, work: Work) -> None:
        self.number = number
        self.work: Work | None = work
        self.bell = threading.Lock()  # Released to wake the thread.
        self.bell.acquire()


class ThreadPool:
    """At most `most` threads. Work goes to the one that was busy last, so that the spare ones can end.

    A subclass may act in each thread as it starts and ends.
    """

    def __init__(self, name: str, most: int) -> None:
        self.name = name
        self.most = most
        self._lock = threading.Lock()
        self._count = 0
        self._free_numbers: list[int] = []  # A heap, so that the threads' names count up from 1.
        self._idle: dict[_Member, None] = {}  # An ordered set.
        self._backlog: deque[Work] = deque()
        self._closed = False

    def __len__(self) -> int:
        return self._count

    @property
    def has_idle_thread(self) -> bool:
        return bool(self._idle)

    def run(self, work: Work) -> None:
        """`work` must catch its own errors. Raises RuntimeError if the system refuses a new thread."""
        with self._lock:
            if self._idle:
                member, _ = self._idle.popitem()
                member.work = work
                member.bell.release()
                return
            if self._count >= self.most:
                self._backlog.append(work)
                return
            self._count += 1
            member = _Member(heapq.heappop(self._free_numbers) if self._free_numbers else self._count, work)
        name = f"{self.name}-{member.number}"
        try:
            threading.Thread(target=self._live, args=[member], name=name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self._remove(member)
            raise

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.run(partial(fulfil, future, call))
        return future

    @contextmanager
    def one_more(self) -> Iterator[None]:
        """Allow a further thread, in place of one that waits for something which later work may free."""
        with self._lock:
            self.most += 1
            work = self._backlog.popleft() if self._backlog else None
        try:
            if work is not None:
                try:
                    self.run(work)
                except RuntimeError:  # The system has no thread to give, so the work keeps its place.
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
                self._idle.popitem()[0].bell.release()

    def on_start(self) -> None:
        pass

    def on_end(self) -> None:
        pass

    def may_end(self) -> bool:
        """Whether an idle thread ends before the pool is closed."""
        return True

    def _live(self, member: _Member) -> None:
        self.on_start()
        while True:
            # Only an exception that other code has thrown into this thread gets this far.
            with suppress(BaseException):
                while work := member.work or self._wait(member):
                    work()
                    member.work = work = None
                break
        try:
            self.on_end()
        finally:
            with self._lock:
                self._remove(member)
                # It came while this thread still counted, and no other may be left to do it.
                stranded = self._backlog.popleft() if self._backlog else None
            if stranded is not None:
                self.run(stranded)

    def _wait(self, member: _Member) -> Work | None:
        """The thread's next work, or None if it is to end."""
        while member.work is None:
            with self._lock:
                if self._backlog:
                    member.work = self._backlog.popleft()
                if member.work is not None or self._closed:
                    break
                self._idle[member] = None
            if not member.bell.acquire(timeout=IDLE):
                with self._lock:
                    self._idle.pop(member, None)
                member.bell.acquire(blocking=False)  # It may have rung as the time ran out.
                if self.may_end():
                    break
        return member.work

    def _remove(self, member: _Member) -> None:
        self._count -= 1
        heapq.heappush(self._free_numbers, member.number)


def call_and_clean_up(call: Callable[[], T]) -> T:
    try:
        return call()
    finally:
        for clean_up in after_thread_call:
            clean_up()


def fulfil(future: Future[T], call: Callable[[], T]) -> None:
    """Give `future` the call's result or error, unless it has been cancelled."""
    if not future.done() and future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # The error's traceback has this frame, and would make a cycle of them.
