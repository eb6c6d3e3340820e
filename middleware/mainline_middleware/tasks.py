"""Tracks an async job's own tasks and timers, so that its steps can be replayed in the same order.

The code that replays steps must know when a job has finished reacting to a step's result, when it has nothing
to do but wait, and which timeouts it has set. The event loop reports to the job's `JobTasks`, and the replay
code attaches an `Observer` to that. Tasks and timers that libraries make for themselves, such as a connection
pool's, are left out.

asyncio has no public way to list a job's tasks and timers, so this reads some of its private attributes.
"""

import asyncio
import sys
import zlib
from collections.abc import Callable, Container, Iterable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import cached_property
from math import inf
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from .awaited import Awaited, awaited_by, is_app_code, package_of, parts_of
from .digests import digest_of

# These make tasks and timers on behalf of whoever calls them.
_ASYNCIO = ("asyncio", "anyio", "async_timeout", "contextlib")


class Observer(Protocol):
    """What the replay code implements in order to follow one job."""

    def notice(self) -> None:
        """Called when one of the job's callbacks has been scheduled, so its code is about to run."""

    def takes(self, timer: "Timer") -> bool:
        """Called when a timer is due. Returns True if the observer will fire it later, in its turn."""

    async def finish(self) -> None:
        """The job's coroutine has ended. The job ends when this returns."""


@dataclass(eq=False)
class Timer:
    """A timeout that the job has set. Its `name` is the same in each run."""

    name: str
    callback: Callable[..., object]
    args: tuple[object, ...]
    handle: asyncio.TimerHandle
    fired: bool = False

    @property
    def pending(self) -> bool:
        return not (self.fired or self.handle.cancelled())

    def fire(self) -> None:
        """Schedule the timer's callback now, whether or not its time has come."""
        if self.pending:
            self.fired = True
            context = self.handle._context  # type: ignore[attr-defined]
            asyncio.get_running_loop().call_soon(self.call, context=context)

    def call(self) -> None:
        """Run the callback. The caller must already be in the timer's context."""
        self.fired = True
        if self.handle.cancelled():
            return
        if hasattr(scope := getattr(self.callback, "__self__", None), "deadline"):
            scope.deadline = -inf  # type: ignore[union-attr]  # anyio's callback would look at the clock again.
        self.callback(*self.args)


@dataclass
class _Branch:
    """What is known of one of a job's tasks."""

    path: str  # Identifies the task by its position among its parent's tasks, which is the same in each run.
    handled: BaseException | None = None  # See `JobTasks.handled`.
    made_at: tuple[tuple[CodeType, int], ...] = ()
    children: int = 0  # How many tasks it has made.


class JobTasks:
    """The tasks and timers of one run of an async job."""

    def __init__(self, root: asyncio.Task[Any] | None) -> None:
        assert root is not None
        self.root = root  # The task that runs the actor.
        self.observer: Observer | None = None
        self.activity = 0  # How many of the job's callbacks have been scheduled.

    # These two are made at first use, since they would be a tenth of an empty job's cost.

    @cached_property
    def _branches(self) -> WeakKeyDictionary[asyncio.Task[Any], _Branch]:
        return WeakKeyDictionary({self.root: _Branch("")})

    @cached_property
    def new_timers(self) -> WeakValueDictionary[int, Timer]:
        """The job's timers, oldest first. A cancelled one drops out, since only its handle refers to it."""
        return WeakValueDictionary()

    def branch(self) -> str:
        """Return the current task's path. If a library made the task, it counts as the job's from now on."""
        return self._current().path

    def handled(self) -> BaseException | None:
        """The error that the job was handling when it made the current task."""
        return self._current().handled

    def made_at(self) -> tuple[tuple[CodeType, int], ...]:
        """The app's code and lines that made the current task, and the tasks that led to it."""
        return self._current().made_at

    def awaited(self, firsts: Iterable[asyncio.Task[Any]], known: Container[asyncio.Task[Any]]) -> Awaited:
        """Return the highest `Awaited` among what the tasks in `firsts` are waiting for.

        A wait for other tasks is followed into those tasks, except for the ones in `known`.
        """
        surest, seen, pending = Awaited.TASKS, set(), list[Any](firsts)
        while pending and surest < Awaited.TIME:
            if (one := pending.pop()) in seen or one in known or one.done():
                continue
            seen.add(one)
            if one in self._branches:
                what, inner = awaited_by(one)
                pending += self.all() if inner is None else inner
            else:
                pending += (parts := [] if isinstance(one, asyncio.Task) else parts_of(one))
                what = Awaited.TASKS if parts else Awaited.OUTSIDE
            surest = max(surest, what)
        return surest

    def all(self) -> list[asyncio.Task[Any]]:
        return list(self._branches)

    def note_task(self, task: asyncio.Task[Any]) -> None:
        """Record a new task as the job's, unless a library made it for its own use."""
        caller, in_set_order = self._caller()
        if caller is None:
            return
        parent = self._current()
        if in_set_order:
            place = _arguments_of(task)
        else:
            parent.children += 1
            place = str(parent.children)
        path = zlib.crc32(f"{parent.path}.{place}".encode())
        stack = walk_stack(sys._getframe(1))
        lines = [(one.f_code, n) for one, n in stack if package_of(one) != __package__ and is_app_code(one)]
        handled = sys.exception() or parent.handled
        self._branches[task] = _Branch(f"{path:x}", handled, (*{*parent.made_at, *lines},))

    def timer_name(self, callback: Callable[..., object]) -> str | None:
        """Name a timer that is being set, or return None for a plain sleep or a library's own timer."""
        if getattr(callback, "__name__", "") == "_set_result_unless_cancelled":
            return None
        function, _ = self._caller()
        return function and f"{function[-180:]} {self.branch()}".rstrip()

    def on_timer_due(self, timer: Timer) -> None:
        if not (timer.fired or (self.observer is not None and self.observer.takes(timer))):
            timer.call()

    def _current(self) -> _Branch:
        return self._branches.setdefault(asyncio.current_task() or self.root, _Branch("?"))

    def _caller(self) -> tuple[str | None, bool]:
        """The name of the app's function that is calling into asyncio, or None if it is a library's.

        With it comes whether the call is to `as_completed`, which makes its tasks in the order of a set.
        """
        frame: FrameType | None = sys._getframe(1)
        in_set_order = False
        while frame is not None and package_of(frame) in (*_ASYNCIO, __package__):
            if frame.f_code is asyncio.Handle._run.__code__:  # The task is asyncio's own, such as a wait_for.
                return "task" if asyncio.current_task() in self._branches else None, in_set_order
            in_set_order |= frame.f_code.co_name == "as_completed"
            frame = frame.f_back
        return frame.f_code.co_qualname if frame is not None and is_app_code(frame) else None, in_set_order


# The job whose own code runs in this context. A broker sets it to None around code that it does not replay.
watched: ContextVar[JobTasks | None] = ContextVar("mainline_job_tasks", default=None)


class ReportingLoop(asyncio.SelectorEventLoop):
    """An event loop that tells each job's `JobTasks` of the callbacks and timers that the job schedules."""

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = super().call_soon(callback, *args, context=context)
        tasks = watched.get() if context is None else context.get(watched)
        if tasks is not None and tasks.observer is not None:
            tasks.activity += 1
            tasks.observer.notice()
        return handle

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        tasks = watched.get() if context is None else context.get(watched)
        if tasks is None or (name := tasks.timer_name(callback)) is None:
            return super().call_at(when, callback, *args, context=context)
        handle = super().call_at(when, lambda: tasks.on_timer_due(timer), context=context)
        timer: Timer = Timer(name, callback, args, handle)
        tasks.new_timers[id(timer)] = timer
        return handle


def _arguments_of(task: asyncio.Task[Any]) -> str:
    """A digest of what the coroutine of a task that has not started was called with."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    if frame is None:
        return ""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return f"{code.co_name} {digest_of([frame.f_locals.get(name) for name in names])}"
