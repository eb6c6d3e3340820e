"""Runs an async job's hooks and layers on the event loop's thread, so that the job needs no other.

Hooks and layers are ordinary nested calls, and the innermost one waits for the job's task. A *fiber* is a
greenlet that holds those calls, suspended, while the loop runs other work. Code in a fiber must never block,
so it passes any call that might to `off_loop`.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, ParamSpec, TypeVar

from .native import native
from .thread_pool import ThreadPool, call_and_clean_up

P = ParamSpec("P")
T = TypeVar("T")

# At most this many of a queue's calls run in threads at once. More would only wait for the GIL or a
# connection.
_AT_ONCE = 8
# A call that has lasted this many seconds stops counting towards _AT_ONCE, so that hung calls hold up no
# others.
_SLOW = 0.25
# Each loop keeps up to this many finished greenlets for reuse. Making one costs as much as an empty job.
_SPARE = 200

# The fiber that each loop is running at this moment, by the id of the loop's thread.
resumed: "dict[int, Fiber]" = {}
_spare: dict[asyncio.AbstractEventLoop, list[Any]] = {}


class Fiber:
    """One job's greenlet. `name` identifies it in the warning about a blocked loop."""

    __slots__ = ("_context", "_greenlet", "_owner", "in_thread", "name")

    def __init__(self, owner: "Fibers", name: object, context: Context) -> None:
        self.name = name
        # Whether a thread is making a call for this fiber. If not, the fiber is waiting for the loop.
        self.in_thread = False
        self._owner = owner
        self._context = context
        self._greenlet = owner.spare.pop() if owner.spare else _new_greenlet(owner.spare)
        self._greenlet.gr_context = context

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` in the fiber until it ends or is suspended. `work` must catch its own errors."""
        # A greenlet keeps its first arguments for as long as it lives. It empties this list, so `work` can be
        # freed.
        self.resume([work])

    def resume(self, value: object = None) -> None:
        """Run it until it ends or is suspended. Only the loop calls this."""
        thread = self._owner.loop_thread
        resumed[thread] = self
        try:
            self._greenlet.switch(value)
        finally:
            del resumed[thread]

    def suspend(self) -> None:
        self._greenlet.parent.switch()

    def call_in_thread(self, call: Callable[[], T]) -> T:
        # A hook may reset a variable that an earlier hook set, which works only in the same Context object.
        # Inside the layers, the job's context is already entered and no other thread can enter it, so the
        # thread gets a copy.
        context = self._context if self._greenlet.gr_context is self._context else copy_context()
        handled = sys.exception()
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(call_and_clean_up(lambda: context.run(_while_handling, handled, call)))
            except BaseException as error:
                errors.append(error)

        self._owner.submit(self, run)
        self.suspend()
        if errors:
            raise errors.pop()
        return results.pop()


def current_fiber() -> Fiber | None:
    """Return the fiber that the caller runs in. It is None in an ordinary thread and in an asyncio task."""
    return resumed.get(native("get_ident")()) if resumed else None


def off_loop(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a call that may block. In a fiber, a thread makes it while the loop goes on."""
    if (fiber := current_fiber()) is None:
        return fn(*args, **kwargs)
    return fiber.call_in_thread(lambda: fn(*args, **kwargs))


class Fibers:
    """The state that one queue's fibers share, such as their calls that await a thread.

    Only the loop's thread may use it.
    """

    def __init__(self, threads: ThreadPool) -> None:
        self.loop_thread: int = native("get_ident")()
        self._loop = asyncio.get_running_loop()
        self.spare = _spare.setdefault(self._loop, [])
        self._threads = threads
        self._waiting: deque[tuple[Fiber, Callable[[], None]]] = deque()
        self._counted: dict[Fiber, asyncio.TimerHandle] = {}
        self._context = Context()  # An empty context for our own callbacks, which belong to no job.

    def submit(self, fiber: Fiber, call: Callable[[], None]) -> None:
        """Have a thread make `call` as soon as there is room, and then resume the fiber."""
        self._waiting.append((fiber, call))
        self._start_waiting_calls()

    def _start_waiting_calls(self) -> None:
        while self._waiting and len(self._counted) < _AT_ONCE:
            try:
                self._start_call(*self._waiting[0])
            except RuntimeError:  # The operating system refused a new thread, so try again later.
                self._loop.call_later(_SLOW, self._start_waiting_calls, context=self._context)
                return
            self._waiting.popleft()

    def _start_call(self, fiber: Fiber, call: Callable[[], None]) -> None:
        def run() -> None:
            fiber.in_thread = True
            call()
            fiber.in_thread = False
            self._loop.call_soon_threadsafe(self._returned, fiber, context=self._context)

        self._threads.run(run)
        self._counted[fiber] = self._loop.call_later(_SLOW, self._stop_counting, fiber, context=self._context)

    def _stop_counting(self, fiber: Fiber) -> None:
        if timer := self._counted.pop(fiber, None):
            timer.cancel()
        self._start_waiting_calls()

    def _returned(self, fiber: Fiber) -> None:
        self._stop_counting(fiber)
        fiber.resume()


def _new_greenlet(spare: list[Any]) -> Any:
    from greenlet import getcurrent, greenlet  # A worker without async jobs does not load it.

    def run_fibers(works: list[Callable[[], None]]) -> None:
        own: Any = getcurrent()
        while True:
            works.pop()()
            if len(spare) >= _SPARE:
                return
            own.gr_context = None
            spare.append(own)
            works = own.parent.switch()

    return greenlet(run_fibers)


def _while_handling(error: BaseException | None, call: Callable[[], T]) -> T:
    """Make `call` with `error` in `sys.exc_info()`, where Dramatiq's Retries looks for a job's error."""
    if error is None:
        return call()
    frames = error.__traceback__
    try:
        raise error
    except BaseException:
        BaseException.with_traceback(error, frames)
        return call()
