"""Finds out what a suspended asyncio task is waiting for.

asyncio has no public way to ask, so this reads the task's private attributes and its frames.
"""

import asyncio
import gc
import sysconfig
from enum import IntEnum
from types import FrameType
from typing import Any

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

# The top-level packages that declare actors. They count as app code even when they are in site-packages.
app_packages: set[str] = set()


class Awaited(IntEnum):
    """What a task can be waiting for. The higher the value, the surer the wait is to end by itself."""

    TASKS = 1  # Other tasks of the same job.
    LOCK = 2  # Or a semaphore, queue, event or future of the app's, which another job may share.
    OUTSIDE = 3  # A socket, a thread or a library.
    TIME = 4  # A sleep, or only its next turn on the loop.


def awaited_by(task: asyncio.Task[Any]) -> tuple[Awaited, list[Any] | None]:
    """Return the sort of thing that `task` waits for and, for `Awaited.TASKS`, the futures themselves.

    The list is None inside `as_completed`, which does not reveal its tasks.
    """
    future = task._fut_waiter  # type: ignore[attr-defined]
    if future is None or future.done():
        return Awaited.TIME, []
    if isinstance(future, asyncio.Task) or parts_of(future):
        return Awaited.TASKS, [future]
    if not (frames := suspended_frames(task.get_coro())):
        return Awaited.OUTSIDE, []
    innermost, names = frames[-1], frames[-1].f_locals
    function = innermost.f_code.co_qualname
    if function.startswith("TaskGroup."):
        return Awaited.TASKS, list(getattr(names["self"], "_tasks", ()))
    if package_of(innermost) != "asyncio":
        chained = any("_chain_future" in repr(callback) for callback, _ in future._callbacks or ())
        return Awaited.LOCK if is_app_code(innermost) and not chained else Awaited.OUTSIDE, []
    if function == "sleep":
        return Awaited.TIME, []
    if function in ("_wait", "wait_for", "_cancel_and_wait"):
        return Awaited.TASKS, list(names.get("fs") or [names["fut"]])
    if innermost.f_globals["__name__"] not in ("asyncio.locks", "asyncio.queues"):
        return Awaited.OUTSIDE, []
    if any(frame.f_code.co_name == "_wait_for_one" for frame in frames):
        return Awaited.TASKS, None
    callers = [frame for frame in frames if package_of(frame) != "asyncio"]
    return Awaited.LOCK if not callers or is_app_code(callers[-1]) else Awaited.OUTSIDE, []


def parts_of(future: Any) -> list[Any]:
    """Return the futures inside a `gather` or a `shield`, or an empty list for any other future."""
    return getattr(future, "_children", None) or [
        cell.cell_contents
        for callback, _ in future._callbacks or ()
        if getattr(callback, "__qualname__", "").startswith("shield.<locals>._outer")
        for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
        if name == "inner"
    ]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_app_code(frame: FrameType) -> bool:
    """Whether the frame runs the app's own code, and not the standard library's or an installed package's."""
    package = package_of(frame)
    return package != "mainline_jobs" and (
        package in app_packages or not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
    )


def suspended_frames(awaitable: Any) -> list[FrameType]:
    """Return the frames of a suspended coroutine and of all that it awaits, outermost first."""
    frames = []
    while awaitable is not None:
        # An `asend` or `athrow` object has no attribute that leads to its generator.
        if type(awaitable).__name__.startswith("async_generator_a"):
            awaitable = gc.get_referents(awaitable)[0]
        if frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
            frames.append(frame)
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
    return frames
