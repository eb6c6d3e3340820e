"""Chooses the moment at which an interrupt is raised in running code.

An exception that is sent to a thread is raised wherever that thread happens to be. If a library has just
taken a lock or is about to release one, the lock leaks, and every job that uses the library freezes.

So the sender inspects the thread's stack first, and waits up to `WAIT_FOR_APP_CODE` for the job to be in the
app's own code. After that it avoids only the places that are known to be unsafe (see `safe_points`). It does
not wait if the job has a program running.

A job that does little but call a library is rarely seen outside it. So as well as polling, the sender
installs a profile hook, with which the thread raises the interrupt itself at its next safe call.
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

# How many seconds an interrupt waits for its job to be in app code. This must be well within the time that a
# job gets to unwind: `Timings.stuck` after its time limit, and 1.5 seconds after a worker's grace.
WAIT_FOR_APP_CODE = 0.5
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Delivery:
    """One pending interrupt, which is raised at most once.

    `wanted()` says whether the current thread or greenlet is still running the job that the interrupt is for.
    `wait` is how many seconds to wait for app code.
    """

    def __init__(self, interrupt: type[Interrupt], wanted: Callable[[], bool], wait: float) -> None:
        self.interrupt = interrupt
        self.wanted = wanted
        self.done = False
        self._wait_until = perf_counter() + wait

    def try_thread(self, thread: int) -> None:
        """Raise it in `thread` if this is a good moment. Call this again until it is `done`."""
        if (frame := running_frame(thread)) is None:
            return
        position = frame.f_lasti
        if _delivering(frame):
            return
        if is_unsafe(frame) or is_near_a_lock(frame) or self._should_wait_at(frame):
            self._hook_on_return(frame, thread)
            return
        arguments = ctypes.c_ulong(thread), ctypes.py_object(self.interrupt)
        # The thread may have run on while we looked. It cannot between the check of its position and the
        # send, because CPython switches threads only after a call, at a function's start or at a loop's end.
        if running_frame(thread) is frame and frame.f_lasti == position and not self.done:
            self.done = True
            _set_async_exception(*arguments)

    def try_greenlet(self, greenlet: Any) -> None:
        """Like `try_thread`, but called from gevent's hub, when the greenlet is in a wait that may raise."""
        frame = greenlet.gr_frame
        while frame is not None and package_of(frame) == "gevent":
            frame = frame.f_back
        if frame is not None and self._should_wait_at(frame):
            self._hook_on_return(frame, native("get_ident")())
        elif not self.done:
            self.done = True
            greenlet.throw(self.interrupt)

    def try_here(self, frame: FrameType) -> None:
        """Like `try_thread`, but called from a signal handler that has interrupted `frame`."""
        if not self.wanted() or _delivering(frame):
            return
        if is_unsafe(frame) or self._should_wait_at(frame):
            self._hook_on_return(frame, native("get_ident")())
        elif not self.done:
            self.done = True
            raise self.interrupt

    def _should_wait_at(self, frame: FrameType) -> bool:
        return perf_counter() < self._wait_until and not is_safe(frame)

    def _hook_on_return(self, innermost: FrameType, thread: int) -> None:
        """Have the thread install our profile hook as soon as one of its library frames returns."""
        for frame in (innermost, *library_frames(innermost)):
            if frame.f_trace is None:  # A debugger's own function there is left alone.
                frame.f_trace = _OnReturn(thread, self._install_hook)

    def _install_hook(self) -> None:
        # We never replace a profiler. The sender's polling then has to deliver the interrupt.
        if sys.getprofile() is None:
            sys.setprofile(self._hook)

    def _hook(self, frame: FrameType, event: str, argument: object) -> None:
        """The profile hook. It raises just before a safe call, so that the call has not yet taken any lock.

        Python removes a profile hook that raises.
        """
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
        return not unsafe and not self._should_wait_at(caller)


class _OnReturn:
    """Calls `action` in `thread`, when the frame that holds this object returns and so drops it.

    Python has no public way to set one other thread's profile hook, so that thread must do it itself.
    """

    def __init__(self, thread: int, action: Callable[[], None]) -> None:
        self._thread = thread
        self._action = action

    def __call__(self, *event: Any) -> None:
        """Do nothing. This object is stored in `f_trace`, which Python calls if a tracer is installed."""

    def __del__(self) -> None:
        if native("get_ident")() == self._thread:
            self._action()


def _delivering(frame: FrameType) -> bool:
    """Whether the frame is inside our own interrupt code, where the job's real position cannot be judged."""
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
