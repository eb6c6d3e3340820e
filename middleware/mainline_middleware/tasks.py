"""An async job's own tasks and timers, for a broker that replays jobs.

Such a broker must know when a job has finished reacting to something, when it has nothing to do but wait, and
which timeouts it has set. The event loop reports to `JobTasks`, and the broker attaches an `Observer`.
Tasks and timers that libraries make for themselves, such as a pool's, are left out.
"""

import asyncio
import gc
import sys
import sysconfig
import zlib
from collections.abc import Callable, Container, Iterable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from .digests import digest_of

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# These make tasks and timers on behalf of whoever calls them.
_ASYNCIO = ("asyncio", "async_timeout")

# The top-level packages that declare async actors. They are the app's even if they are installed.
app_packages: set[str] = set()


class Observer(Protocol):
    def notice(self) -> None:
        """The job's own code is about to run."""

    def ring(self, timer: "Timer") -> None:
        """A timer's time has come. It fires only when the observer calls its `fire`."""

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
        if self.pending:
            self.fired = True
            context = self.handle._context  # type: ignore[attr-defined]
            asyncio.get_running_loop().call_soon(self.callback, *self.args, context=context)


@dataclass
class _Branch:
    path: str  # Made from its place among its parent's tasks, so it is the same in each run.
    in_handler: bool = False
    children: int = 0


class JobTasks:
    def __init__(self, root: asyncio.Task[Any] | None) -> None:
        assert root is not None
        self.root = root  # The task that runs the actor.
        self.observer: Observer | None = None
        self.activity = 0  # How many of the job's callbacks have been scheduled.
        self._branches: WeakKeyDictionary[asyncio.Task[Any], _Branch] = WeakKeyDictionary({root: _Branch("")})
        # In the order in which they were set. Cancelling a timer's handle drops the last reference to it.
        self.new_timers: WeakValueDictionary[int, Timer] = WeakValueDictionary()

    def branch(self) -> str:
        """The current task's path. One that a library made becomes the job's by asking."""
        return self._current().path

    def made_in_handler(self) -> bool:
        """Whether the current task was made while the job was handling an exception."""
        return self._current().in_handler

    def unfinished(self) -> list[asyncio.Task[Any]]:
        return [task for task in self._branches if not task.done()]

    def waiting(self, known: Container[asyncio.Task[Any]]) -> Literal["each other", "locks"] | None:
        """What the tasks other than those `known` wait for, or None if any has something to do.

        "locks" means that one waits for a lock, semaphore, queue or event, which another job may share.
        """
        answer: Literal["each other", "locks"] = "each other"
        for task in self.unfinished():
            if task not in known:
                if (awaited := self._awaited_by(task)) is None:
                    return None
                if awaited == "locks":
                    answer = awaited
        return answer

    def note_task(self, task: asyncio.Task[Any]) -> None:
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
        self._branches[task] = _Branch(f"{path:x}", parent.in_handler or sys.exception() is not None)

    def timer_name(self, callback: Callable[..., object]) -> str | None:
        """None unless the job's own code is setting a timeout. A plain sleep is none."""
        if getattr(callback, "__name__", "") == "_set_result_unless_cancelled":
            return None
        function, _ = self._caller()
        return function and f"{function[-180:]} {self.branch()}".rstrip()

    def ring(self, timer: Timer) -> None:
        if self.observer is None:
            timer.fire()
        else:
            self.observer.ring(timer)

    def _current(self) -> _Branch:
        return self._branches.setdefault(asyncio.current_task() or self.root, _Branch("?"))

    def _caller(self) -> tuple[str | None, bool]:
        """The name of the app's function that is calling into asyncio, or None if it is a library's.

        With it comes whether the call is to `as_completed`, which makes its tasks in the order of a set.
        """
        frame: FrameType | None = sys._getframe(1)
        in_set_order = False
        while frame is not None and _package(frame) in (*_ASYNCIO, __package__):
            if frame.f_code is asyncio.Handle._run.__code__:  # The task is asyncio's own, such as a wait_for.
                return "task" if asyncio.current_task() in self._branches else None, in_set_order
            in_set_order |= frame.f_code.co_name == "as_completed"
            frame = frame.f_back
        return frame.f_code.co_qualname if frame is not None and _is_the_apps(frame) else None, in_set_order

    def _awaited_by(self, task: asyncio.Task[Any]) -> Literal["each other", "locks"] | None:
        """asyncio has no public way to ask, so this reads the task's future and its suspended frames."""
        future = task._fut_waiter  # type: ignore[attr-defined]
        if future is None or future.done():
            return None
        if self._are_ours([future]):
            return "each other"
        frames = _suspended_frames(task.get_coro())
        if not frames:
            return None
        innermost, name = frames[-1], frames[-1].f_code.co_qualname
        if name.startswith("TaskGroup."):
            return "each other"
        if _package(innermost) != "asyncio":
            return None
        if name in ("_wait", "wait_for"):
            awaited = innermost.f_locals.get("fs") or [innermost.f_locals.get("fut")]
            return "each other" if self._are_ours(awaited) else None
        if innermost.f_globals["__name__"] not in ("asyncio.locks", "asyncio.queues"):
            return None
        if any(frame.f_code.co_name == "_wait_for_one" for frame in frames):  # as_completed.
            return "each other"
        callers = [frame for frame in frames if _package(frame) != "asyncio"]
        return "locks" if not callers or _is_the_apps(callers[-1]) else None

    def _are_ours(self, futures: Iterable[Any]) -> bool:
        """Whether only the job's own tasks will end these, directly or through a gather or a shield."""
        for future in futures:
            if not (future.done() or future in self._branches):
                inner = getattr(future, "_children", None) or _shielded_by(future)
                if not (inner and self._are_ours(inner)):
                    return False
        return True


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
        handle = super().call_at(when, lambda: tasks.ring(timer), context=context)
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


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_the_apps(frame: FrameType) -> bool:
    package = _package(frame)
    return package != "mainline_jobs" and (
        package in app_packages or not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
    )


def _suspended_frames(awaitable: Any) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while awaitable is not None:
        if type(awaitable).__name__.startswith("async_generator_a"):  # It does not name its generator.
            awaitable = gc.get_referents(awaitable)[0]
        if frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
            frames.append(frame)
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
    return frames


def _shielded_by(future: Any) -> list[Any]:
    return [
        cell.cell_contents
        for callback, _ in future._callbacks or ()
        if getattr(callback, "__qualname__", "").startswith("shield.")
        for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
        if name == "inner"
    ]
