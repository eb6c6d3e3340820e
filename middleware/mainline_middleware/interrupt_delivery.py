"""Choosing the moment at which an interrupt is raised in running code.

An exception sent to a thread lands wherever that thread happens to be. Just after logging has taken its
lock, or just before it gives it back, that leaks the lock and freezes every thread that logs. So the
sender looks first. If the moment is bad it tries again later, and also has the thread raise the interrupt
itself at its next safe call: threads that queue for one lock are hardly ever seen anywhere else.
"""

import ctypes
import dis
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from dramatiq.middleware import Interrupt

from .native import native

_LOCKING = re.compile("acquire|release|__enter__|__exit__")
_WAITING = re.compile("wait|join")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Delivery:
    """One interrupt on its way, which is raised at most once.

    `wanted` says whether the job that it is meant for is still what runs.
    """

    def __init__(self, interrupt: type[Interrupt], wanted: Callable[[], bool]) -> None:
        self.interrupt = interrupt
        self.wanted = wanted
        self.done = False

    def try_thread(self, thread: int) -> None:
        """Raise it in `thread` if this is a good moment. Call this again until it is `done`."""
        if (frame := running_frame(thread)) is None:
            return
        position = frame.f_lasti
        if _delivering(frame):
            return
        if _bad_moment(frame) or _near_a_lock(frame):
            if frame.f_trace is None:  # A debugger's own function there is left alone.
                frame.f_trace = _OnReturn(thread, self._install_hook)
            return
        arguments = ctypes.c_ulong(thread), ctypes.py_object(self.interrupt)
        # The thread may have run on while we looked. It cannot between the check of its position and the
        # send, because CPython switches threads only after a call, at a function's start or at a loop's end.
        if running_frame(thread) is frame and frame.f_lasti == position and not self.done:
            self.done = True
            _set_async_exception(*arguments)

    def try_here(self, frame: FrameType) -> None:
        """The same from a signal handler or a profile hook, which runs on top of `frame`."""
        if self.wanted() and not _bad_moment(frame) and not _delivering(frame) and not self.done:
            self.done = True
            raise self.interrupt

    def _install_hook(self) -> None:
        if sys.getprofile() is None:  # A profiler is left alone, and the sender's next looks must do.
            sys.setprofile(self._hook)

    def _hook(self, frame: FrameType, event: str, argument: object) -> None:
        """Python removes a profile hook that raises."""
        resumes = frame.f_code.co_flags & _RESUMABLE  # Raising would skip a generator's `finally`.
        if self.done or not self.wanted():
            sys.setprofile(None)
        elif event == "call" and not resumes and frame.f_back and not _bad_moment(frame.f_back):
            self.try_here(frame)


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


def _bad_moment(frame: FrameType) -> bool:
    """Whether an exception in this innermost frame could leak a lock."""
    package, function = _package(frame), frame.f_code.co_name
    return (
        (package in ("logging", "threading") and _LOCKING.search(function) is not None)
        or package == "gevent"  # Under gevent, every lock runs some of its Python code.
        or frame.f_lasti in _calls_of_enter(frame.f_code)
    )


def _near_a_lock(frame: FrameType) -> bool:
    """From Python 3.13, what is sent to a computing thread lands one call later than where it was seen."""
    return _package(frame) in ("logging", "queue", "threading") and not _WAITING.search(frame.f_code.co_name)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _calls_of_enter(code: CodeType) -> frozenset[int]:
    """Python 3.14 can raise after `with lock:` has taken the lock, and before the block protects it."""
    return frozenset(
        call.offset
        for load, call in pairwise(dis.get_instructions(code))
        if load.opname == "LOAD_SPECIAL" and load.argrepr == "__enter__"
    )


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
