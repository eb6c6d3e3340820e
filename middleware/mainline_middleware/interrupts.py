"""Raising an exception inside a running job, and nowhere else.

A job is *armed* while its `_target` names what runs it: a thread's id, a greenlet, or a task on an
event loop. A sender writes `_interrupt` and then reads `_target`; the job writes `_target` and then
reads `_interrupt`. So one of them always sees the other, and a job that nobody interrupts takes no lock.
"""

import _thread
import ctypes
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import perf_counter
from typing import Any

from dramatiq.middleware import Interrupt, TimeLimitExceeded

from .coroutines import Task
from .native import native, under_gevent

# How long a greenlet's interrupt waits for the hub before the hub is taken to be held.
_HUB_PATIENCE = 0.02
_LONGEST_SLEEP = 3600.0


class Interruptible:
    """The part of a job that interrupts act on."""

    __slots__ = ("_deadline", "_interrupt", "_target")

    _deadline: float
    _interrupt: type[Interrupt] | None
    _target: Any

    def interrupt(self, interrupt: type[Interrupt]) -> None:
        with watchdog.lock:
            self._interrupt = interrupt
            target = self._target
            if isinstance(target, int):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(target), ctypes.py_object(interrupt)
                )
            elif isinstance(target, Task):
                target.cancel()
            elif target is not None:
                watchdog.throw_in_greenlet(self, target)


class Watchdog:
    """One real thread that sleeps until the earliest deadline.

    A job adds itself to `running`, and wakes the thread only if its deadline comes before `wake_at`.
    That time is kept when its job ends early, so a stream of jobs with one limit wakes it once a limit.
    """

    def __init__(self) -> None:
        self.running: set[Interruptible] = set()
        self.reset()

    def reset(self) -> None:
        self.running.clear()
        self.started = False
        self.wake_at = inf
        self.lock = native("RLock")()
        self.current_target: Callable[[], object] = _thread.get_ident
        self._alarm = native("allocate_lock")()
        self._expired: set[Interruptible] = set()
        self._undelivered: set[Interruptible] = set()

    def start(self) -> None:
        with self.lock:
            if self.started:
                return
            if under_gevent():
                from gevent import get_hub, getcurrent

                self.current_target = getcurrent
                self._hub = get_hub()
                # Only the main thread may handle signals; elsewhere a held hub stays held.
                with suppress(ValueError):
                    signal.signal(signal.SIGURG, self._raise_in_current_greenlet)
            native("start_new_thread")(self._watch, ())
            self.started = True

    def wake_by(self, deadline: float) -> None:
        with self.lock:
            if deadline < self.wake_at:
                self.wake_at = deadline
                if self._alarm.locked():
                    self._alarm.release()

    def _watch(self) -> None:
        while True:
            remaining = self.wake_at - perf_counter()
            if remaining > 0:
                self._alarm.acquire(timeout=min(remaining, _LONGEST_SLEEP))
            else:
                self._check()

    def _check(self) -> None:
        # Before the scan: a job that the scan misses then sees this, and sets the alarm itself.
        self.wake_at = inf
        self._undelivered.intersection_update(self.running)
        if self._undelivered:
            _thread.interrupt_main(signal.SIGURG)
            self.wake_by(perf_counter() + _HUB_PATIENCE)
        now = perf_counter()
        self._expired &= self.running
        for job in self.running - self._expired:
            if job._deadline <= now:
                self._expired.add(job)
                job.interrupt(TimeLimitExceeded)
            else:
                self.wake_by(job._deadline)

    def throw_in_greenlet(self, job: Interruptible, greenlet: Any) -> None:
        """Throw from the hub. If the job is computing, and so holds the hub, a signal handler raises."""

        def throw() -> None:
            if job._target is greenlet and job in self._undelivered:
                self._undelivered.discard(job)
                greenlet.throw(job._interrupt)

        self._undelivered.add(job)
        self._hub.loop.run_callback_threadsafe(throw)
        self.wake_by(perf_counter() + _HUB_PATIENCE)

    def _raise_in_current_greenlet(self, *_: object) -> None:
        greenlet = self.current_target()
        for job in self._undelivered.copy():
            if job._target is greenlet and job._interrupt is not None:
                self._undelivered.discard(job)
                raise job._interrupt


watchdog = Watchdog()
os.register_at_fork(after_in_child=watchdog.reset)
