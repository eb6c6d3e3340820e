"""Running a job's hooks and layers on the event loop's own thread, so that an async job needs no other.

They are ordinary nested calls, and the innermost waits for the job's task. A fiber is a greenlet that holds
those calls while the loop goes on. Nothing in one may block: what might is passed to `off_loop`.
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

# So many of a queue's calls are off the loop at once. More would only queue for the GIL or a connection.
_AT_ONCE = 8
# A call that has lasted this many seconds no longer counts, so that jobs which hang hold up no others.
_SLOW = 0.25
# A loop keeps so many greenlets for later fibers. A new one costs as much as an empty job.
_SPARE = 200

# By a loop's thread, the fiber that it is running at this moment.
resumed: "dict[int, Fiber]" = {}
_spare: dict[asyncio.AbstractEventLoop, list[Any]] = {}


class Fiber:
    """`name` is what the log calls it, should it block the loop."""

    __slots__ = ("_context", "_greenlet", "_owner", "in_thread", "name")

    def __init__(self, owner: "Fibers", name: object, context: Context) -> None:
        self.name = name
        self.in_thread = False  # Whether a thread is making a call for it. If not, it depends on the loop.
        self._owner = owner
        self._context = context
        self._greenlet = owner.spare.pop() if owner.spare else _new_greenlet(owner.spare)
        self._greenlet.gr_context = context

    def start(self, work: Callable[[], None]) -> None:
        """`work` must catch its own errors."""
        self.resume([work])  # In a list, since a greenlet keeps its first arguments for as long as it lives.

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
        # A hook may reset a variable that another has set, which takes the very same context. Inside the
        # layers the job's own is in use, and no other thread can enter that.
        context = self._context if self._greenlet.gr_context is self._context else copy_context()
        handled = sys.exception()
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(call_and_clean_up(lambda: context.run(_while_handling, handled, call)))
            except BaseException as error:
                errors.append(error)

        self._owner.line_up(self, run)
        self.suspend()
        if errors:
            raise errors.pop()
        return results.pop()


def current_fiber() -> Fiber | None:
    """None on any thread but a loop's, and in a task."""
    return resumed.get(native("get_ident")()) if resumed else None


def off_loop(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a call that may block. In a fiber, a thread makes it while the loop goes on."""
    if (fiber := current_fiber()) is None:
        return fn(*args, **kwargs)
    return fiber.call_in_thread(lambda: fn(*args, **kwargs))


class Fibers:
    """What one queue's fibers share, such as the line of those that need a thread. Only the loop uses it."""

    def __init__(self, threads: ThreadPool) -> None:
        self.loop_thread: int = native("get_ident")()
        self._loop = asyncio.get_running_loop()
        self.spare = _spare.setdefault(self._loop, [])
        self._threads = threads
        self._line: deque[tuple[Fiber, Callable[[], None]]] = deque()
        self._counted: dict[Fiber, asyncio.TimerHandle] = {}
        self._context = Context()  # For its callbacks, which are no job's.

    def line_up(self, fiber: Fiber, call: Callable[[], None]) -> None:
        """The fiber is resumed when the call has been made."""
        self._line.append((fiber, call))
        self._advance()

    def _advance(self) -> None:
        while self._line and len(self._counted) < _AT_ONCE:
            try:
                self._send(*self._line[0])
            except RuntimeError:  # The system has no thread to give just now.
                self._loop.call_later(_SLOW, self._advance, context=self._context)
                return
            self._line.popleft()

    def _send(self, fiber: Fiber, call: Callable[[], None]) -> None:
        def run() -> None:
            fiber.in_thread = True
            call()
            fiber.in_thread = False
            self._loop.call_soon_threadsafe(self._returned, fiber, context=self._context)

        self._threads.run(run)
        self._counted[fiber] = self._loop.call_later(_SLOW, self._discount, fiber, context=self._context)

    def _discount(self, fiber: Fiber) -> None:
        if timer := self._counted.pop(fiber, None):
            timer.cancel()
        self._advance()

    def _returned(self, fiber: Fiber) -> None:
        self._discount(fiber)
        fiber.resume()


def _new_greenlet(spare: list[Any]) -> Any:
    from greenlet import getcurrent, greenlet  # A worker without async jobs does not load it.

    def live(works: list[Callable[[], None]]) -> None:
        own: Any = getcurrent()
        while True:
            works.pop()()
            if len(spare) >= _SPARE:
                return
            own.gr_context = None
            spare.append(own)
            works = own.parent.switch()

    return greenlet(live)


def _while_handling(error: BaseException | None, call: Callable[[], T]) -> T:
    """Dramatiq's Retries, for one, reads a job's error from `sys.exc_info()`."""
    if error is None:
        return call()
    frames = error.__traceback__
    try:
        raise error
    except BaseException:
        BaseException.with_traceback(error, frames)
        return call()
