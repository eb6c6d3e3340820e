"""Threads that start when work needs them, and end when they have been idle for a while."""

import heapq
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

# After so many seconds without work a thread is idle, and after so many it ends.
IDLE_AFTER = 2.0
END_AFTER = 10.0

Work = Callable[[], object]


class _Member:
    def __init__(self, number: int, work: Work) -> None:
        self.number = number
        self.work: Work | None = work
        self.bell = threading.Lock()  # Released to wake the thread.
        self.bell.acquire()


class ThreadPool:
    """At most `most` threads. Work goes to the one that was busy last, so that the spare ones can end.

    A subclass may act in each thread as it starts, becomes idle and ends.
    """

    def __init__(self, name: str, most: int) -> None:
        self.name = name
        self.most = most
        self._lock = threading.Lock()
        self._count = 0
        self._free_numbers: list[int] = []  # A heap, so that the threads' names count up from 1.
        # Those that wait for work, as ordered sets: the ones that are not idle yet, and the ones that are.
        self._recent: dict[_Member, None] = {}
        self._idle: dict[_Member, None] = {}
        self._backlog: deque[Work] = deque()
        self._closed = False

    def __len__(self) -> int:
        return self._count

    @property
    def has_free_thread(self) -> bool:
        return bool(self._recent or self._idle)

    def run(self, work: Work) -> None:
        """`work` must catch its own errors. Raises RuntimeError if the system refuses a new thread."""
        with self._lock:
            if waiting := self._recent or self._idle:
                member, _ = waiting.popitem()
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
            self._remove(member)
            raise

    def close(self) -> None:
        """End each thread as soon as it has no work."""
        with self._lock:
            self._closed = True
            for waiting in (self._recent, self._idle):
                while waiting:
                    waiting.popitem()[0].bell.release()

    def on_start(self) -> None:
        pass

    def on_idle(self) -> None:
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
                self._serve(member)
                break
        try:
            self.on_end()
        finally:
            if stranded := self._remove(member):
                self.run(stranded)

    def _serve(self, member: _Member) -> None:
        while True:
            if member.work is not None:
                member.work()
                member.work = None
            if self._wait(member, self._recent, IDLE_AFTER):
                continue
            if self._closed:
                return
            self.on_idle()
            if not self._wait(member, self._idle, END_AFTER - IDLE_AFTER if self.may_end() else -1):
                return

    def _wait(self, member: _Member, among: dict[_Member, None], seconds: float) -> bool:
        """Returns whether the thread has been given work."""
        with self._lock:
            if self._backlog:
                member.work = self._backlog.popleft()
                return True
            if self._closed:
                return False
            among[member] = None
        woken = False
        try:
            woken = member.bell.acquire(timeout=seconds)
        finally:
            if not woken:
                with self._lock:
                    among.pop(member, None)
                member.bell.acquire(blocking=False)  # It may have rung as the time ran out.
        return member.work is not None

    def _remove(self, member: _Member) -> Work | None:
        """Returns work that has been waiting for this thread's place in the pool."""
        with self._lock:
            self._count -= 1
            heapq.heappush(self._free_numbers, member.number)
            return self._backlog.popleft() if self._backlog else None
