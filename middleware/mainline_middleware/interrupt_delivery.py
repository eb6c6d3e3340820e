"""Choosing the moment at which an interrupt is raised in running code.

An exception sent to a thread lands wherever that thread happens to be. Just after a library has taken its
lock, or just before it gives it back, that leaks the lock and freezes every job that uses the library. So
the sender looks first, and waits a moment for the job to be in its own code. After that moment it avoids only
the places that are known to be bad. While it waits it looks again and again, and also has the thread raise
the interrupt itself at its next safe call: a job that does little but call a library is hardly ever seen
outside it.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable
from time import perf_counter
from traceback import walk_stack
from types import FrameType
from typing import Any

from dramatiq.middleware import Interrupt

from .awaited import package_of
from .native import native
from .safe_points import LOCKING, is_near_a_lock, is_safe, is_unsafe, library_frames

# How many seconds an interrupt waits for its job's own code. It must be well within the time that a job gets
# to unwind: `Timings.stuck` after its time limit, and a second and a half after a worker's grace.
PATIENCE = 0.5
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Delivery:
    """One interrupt on its way, which is raised at most once.

    `wanted` says whether the job that it is meant for is still what runs.
    """

    def __init__(self, interrupt: type[Interrupt], wanted: Callable[[], bool], patience: float) -> None:
        self.interrupt = interrupt
        self.wanted = wanted
        self.done = False
        self._patient_until = perf_counter() + patience

    def try_thread(self, thread: int) -> None:
        """Raise it in `thread` if this is a good moment. Call this again until it is `done`."""
        if (frame := running_frame(thread)) is None:
            return
        position = frame.f_lasti
        if _delivering(frame):
            return
        if is_unsafe(frame) or is_near_a_lock(frame) or self._waits_at(frame):
            self._raise_after(frame, thread)
            return
        arguments = ctypes.c_ulong(thread), ctypes.py_object(self.interrupt)
        # The thread may have run on while we looked. It cannot between the check of its position and the
        # send, because CPython switches threads only after a call, at a function's start or at a loop's end.
        if running_frame(thread) is frame and frame.f_lasti == position and not self.done:
            self.done = True
            _set_async_exception(*arguments)

    def try_greenlet(self, greenlet: Any) -> None:
        """The same from the hub. While that runs the greenlet is in a wait, and any wait may raise."""
        frame = greenlet.gr_frame
        while frame is not None and package_of(frame) == "gevent":
            frame = frame.f_back
        if frame is not None and self._waits_at(frame):
            self._raise_after(frame, native("get_ident")())
        elif not self.done:
            self.done = True
            greenlet.throw(self.interrupt)

    def try_here(self, frame: FrameType) -> None:
        """The same from a signal handler, which runs on top of `frame`."""
        if not self.wanted() or _delivering(frame):
            return
        if is_unsafe(frame) or self._waits_at(frame):
            self._raise_after(frame, native("get_ident")())
        elif not self.done:
            self.done = True
            raise self.interrupt

    def _waits_at(self, frame: FrameType) -> bool:
        return perf_counter() < self._patient_until and not is_safe(frame)

    def _raise_after(self, innermost: FrameType, thread: int) -> None:
        for frame in (innermost, *library_frames(innermost)):
            if frame.f_trace is None:  # A debugger's own function there is left alone.
                frame.f_trace = _OnReturn(thread, self._install_hook)

    def _install_hook(self) -> None:
        if sys.getprofile() is None:  # A profiler is left alone, and the sender's next looks must do.
            sys.setprofile(self._hook)

    def _hook(self, frame: FrameType, event: str, argument: object) -> None:
        """Raises in place of a call, which has then taken nothing. Python removes a hook that raises."""
        if self.done or not self.wanted():
            sys.setprofile(None)
        elif self._may_replace_call(frame, event, argument) and not _delivering(frame) and not self.done:
            self.done = True
            raise self.interrupt

    def _may_replace_call(self, frame: FrameType, event: str, builtin: object) -> bool:
        if event == "c_call":
            return not LOCKING.search(getattr(builtin, "__name__", "")) and is_safe(frame)
        # Raising as a generator resumes would skip its `finally`.
        if event != "call" or frame.f_code.co_flags & _RESUMABLE or (caller := frame.f_back) is None:
            return False
        unsafe = LOCKING.search(frame.f_code.co_name) or is_unsafe(frame) or is_unsafe(caller)
        return not unsafe and not self._waits_at(caller)


class _OnReturn:
    """Calls `action` in `thread`, when the frame that holds this object returns and so drops it.

    Python has no public way to set one other thread's profile hook, so that thread must do it itself.
    """

    def __init__(self, thread: int, action: Callable[[], None]) -> None:
        self._thread = thread
        self._action = action

    def __call__(self, *event: Any) -> None:
        """It stands in the frame's `f_trace`, which is called while a tracer is installed."""

    def __del__(self) -> None:
        if native("get_ident")() == self._thread:
            self._action()


def _delivering(frame: FrameType) -> bool:
    """Whether the frame works for a delivery, and so hides the place where an exception would come out."""
    senders = (__name__, f"{__package__}.interrupts")
    return any(outer.f_globals.get("__name__") in senders for outer, _ in walk_stack(frame))


def running_frame(thread: int) -> FrameType | None:
    # `sys._current_frames` is documented, despite its name. In early releases of Python 3.11, a garbage
    # collection that starts inside it can deadlock the process.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if collecting:
            gc.enable()
