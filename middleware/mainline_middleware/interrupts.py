"""Raises an exception inside a running job, and nowhere else.

While a job's own code runs, its `_target` is whatever runs it: a thread's id, a greenlet or a `Task`. To
interrupt the job, a sender writes `_interrupt` and then reads `_target`. The job writes `_target` and then
reads `_interrupt`. So one of them always sees the other's write, and a job that nobody interrupts takes no
lock.

`interrupt_delivery` chooses the exact moment, and `programs` ends the programs that the job has started.
"""

import _thread
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from dramatiq.middleware import Interrupt, TimeLimitExceeded

from .coroutines import Task
from .interrupt_delivery import WAIT_FOR_APP_CODE, Delivery, running_frame
from .logs import safe_logger
from .native import native, under_gevent

if TYPE_CHECKING:
    from .programs import Programs

logger = safe_logger(__name__)

# After how many seconds the watchdog tries again to deliver a pending interrupt.
_RETRY = 0.01
_LONGEST_SLEEP = 3600.0


class Interruptible:
    """The part of a job that interrupts act on."""

    __slots__ = ("_deadline", "_delivery", "_interrupt", "_last_deadline", "_programs", "_target")

    _deadline: float
    _delivery: Delivery | None  # The latest attempt to raise `_interrupt`.
    _interrupt: type[Interrupt] | None
    _last_deadline: float  # The job's own deadline, while `limited` has set a shorter one.
    _programs: "tuple[Programs, ...]"
    _target: Any

    def interrupt(self, interrupt: type[Interrupt]) -> None:
        """Raise `interrupt` in the job, and end the programs that it has started."""
        # A job that has ended keeps the programs that it chose to leave running.
        to_end = () if self._target is None else self._programs
        for programs in to_end:
            programs.close()
        with watchdog.lock:
            self._interrupt = interrupt
            target = self._target
            if target is not None:  # The job may have started a program since the check above.
                seen, to_end = to_end, self._programs
                for programs in to_end[len(seen) :]:
                    programs.close()
            if isinstance(target, Task):
                target.cancel()
            elif target is not None:
                if target == watchdog.current_target():
                    raise interrupt  # The job is interrupting itself.
                watchdog.deliver(self, target, interrupt)
        # Programs are signalled last, so that the job sees its interrupt and not a program that failed.
        for programs in to_end:
            programs.terminate()
            watchdog.schedule_kill(programs)

    @property
    def interruption(self) -> type[Interrupt] | None:
        """The interrupt that the job has been sent, if any."""
        return self._interrupt

    def clear_interrupt(self) -> bool:
        """Clear the job's interrupt, so that the job can go on. Returns whether it had been raised."""
        with watchdog.lock:
            delivery, self._interrupt, self._delivery = self._delivery, None, None
            if delivery is None or delivery.done:
                return True
            delivery.done = True
            return False

    @contextmanager
    def limited(self, seconds: float, error: Exception) -> Iterator[None]:
        """Give a block in the job's own thread a shorter time limit. Past it, the block raises `error`."""
        own, deadline = self._deadline, perf_counter() + seconds
        try:
            try:
                self._last_deadline = own
                self._deadline = min(own, deadline)
                watchdog.wake_by(self._deadline)
                yield
            finally:
                self._deadline = own
                self._last_deadline = 0.0
                watchdog.wake_by(own)
        except TimeLimitExceeded as interrupt:
            if perf_counter() >= own:
                raise
            raise error from interrupt
        finally:
            if self._interrupt is TimeLimitExceeded and perf_counter() < own:
                self.clear_interrupt()
                watchdog.watch_again(self)

    @property
    def in_own_thread(self) -> bool:
        """Whether the caller is the thread or greenlet that runs the job's own code."""
        return bool(self._target == watchdog.current_target())

    def innermost_frame(self) -> FrameType | None:
        """Return the frame that a blocking job is in now, for another thread or greenlet to inspect."""
        target = self._target
        return running_frame(target) if isinstance(target, int) else getattr(target, "gr_frame", None)

    def _open_programs(self) -> "Programs":
        """Return the set in which to record a program that the job is about to start."""
        from .programs import Programs  # A worker whose jobs start no program does not load psutil.

        if not self._programs or self._programs[-1].closed:
            added = (Programs(),)  # Made first, so that no other thread runs in the middle of the `+=`.
            self._programs += added
        if self._interrupt is not None:
            self._take_pending_interrupt()
        return self._programs[-1]

    def _take_pending_interrupt(self) -> None:
        """Raise a pending interrupt now, before the job starts a program.

        Nothing would end that program, and no interrupt could reach the job while it waited for it.
        """
        try:
            watchdog.lock.acquire()  # Once we have the lock, the interrupt's sender has finished.
        finally:
            watchdog.lock.release()
        if (delivery := self._delivery) is not None and delivery.wanted() and not delivery.done:
            delivery.done = True
            raise delivery.interrupt


class TimeLimitWatchdog:
    """Enforces time limits and retries pending interrupts, from one real thread.

    The thread sleeps until `wake_at`. A job adds itself to `running`, and wakes the thread only if its own
    deadline is earlier. `wake_at` is not moved when a job ends early, so with a ten-minute limit the thread
    wakes once in ten minutes, however many jobs run.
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
        self._deliveries: dict[Interruptible, Delivery] = {}
        self._exiting: set[Programs] = set()

    def start(self) -> None:
        with self.lock:
            if self.started:
                return
            if under_gevent():
                from gevent import get_hub, getcurrent

                self.current_target = getcurrent
                self._hub = get_hub()
                # Only the main thread may handle signals. With a hub in another thread, a job is
                # interrupted only when it waits.
                with suppress(ValueError):
                    signal.signal(signal.SIGURG, self._on_urgent_signal)
            sys.unraisablehook = partial(self._on_unraisable, sys.unraisablehook)
            native("start_new_thread")(self._watch, ())
            self.started = True

    def wake_by(self, deadline: float) -> None:
        with self.lock:
            if deadline < self.wake_at:
                self.wake_at = deadline
                if self._alarm.locked():
                    self._alarm.release()

    def watch_again(self, job: Interruptible) -> None:
        """Resume watching a job whose shorter limit has expired, and which has its own deadline back."""
        self._expired.discard(job)
        self.wake_by(0.0)

    def _watch(self) -> None:
        while True:
            remaining = self.wake_at - perf_counter()
            if remaining > 0:
                self._alarm.acquire(timeout=min(remaining, _LONGEST_SLEEP))
                continue
            try:
                self._check()
            except Exception:
                logger.exception("Time limits could not be checked. Trying again.")
                self.wake_by(perf_counter() + 1)

    def _check(self) -> None:
        # This comes before the scan, so that a job which the scan misses sees it and sets the alarm itself.
        self.wake_at = inf
        self._retry_deliveries()
        now = perf_counter()
        self._expired &= self.running
        for job in self.running - self._expired:
            if job._deadline <= now:
                self._expired.add(job)
                job.interrupt(TimeLimitExceeded)
            else:
                self.wake_by(job._deadline)
        for programs in self._exiting.copy():
            if programs.kill_at <= now:
                self._exiting.discard(programs)
                programs.send(signal.SIGKILL)
            else:
                self.wake_by(programs.kill_at)

    def schedule_kill(self, programs: "Programs") -> None:
        """Send SIGKILL at `kill_at`. The job cannot, if it is waiting for a program that ignores SIGTERM."""
        self._exiting.add(programs)
        self.wake_by(programs.kill_at)

    def deliver(self, job: Interruptible, target: Any, interrupt: type[Interrupt]) -> None:
        """Start raising `interrupt` in a thread or a greenlet. The caller holds the lock."""
        if (earlier := self._deliveries.get(job)) is not None:
            earlier.done = True
        # A job whose program is about to be ended must see its interrupt, and not a program that failed.
        wait = 0.0 if any(programs.were_running for programs in job._programs) else WAIT_FOR_APP_CODE
        job._delivery = delivery = Delivery(interrupt, lambda: job._target == self.current_target(), wait)
        if isinstance(target, int):
            delivery.try_thread(target)
        else:
            self._hub.loop.run_callback_threadsafe(_throw_from_hub, job, delivery)
        if not delivery.done:
            self._deliveries[job] = delivery
            self.wake_by(perf_counter() + _RETRY)

    def _retry_deliveries(self) -> None:
        with self.lock:
            for job, delivery in self._deliveries.copy().items():
                target = job._target
                if delivery.done or target is None:
                    del self._deliveries[job]
                    continue
                if isinstance(target, int):
                    delivery.try_thread(target)
                else:
                    self._hub.loop.run_callback_threadsafe(_throw_from_hub, job, delivery)
                    # If the job is computing, the hub never runs that callback. A signal handler still runs.
                    _thread.interrupt_main(signal.SIGURG)
                self.wake_by(perf_counter() + _RETRY)

    def _on_unraisable(self, report: Callable[[Any], object], dropped: Any) -> None:
        """Python drops what is raised in a finalizer or a weak reference's callback, so send it again."""
        interrupt, target = dropped.exc_type, self.current_target()
        for job in self.running.copy():
            if job._interrupt == interrupt and job._target == target:
                with self.lock:
                    self.deliver(job, target, interrupt)
                return
        report(dropped)

    def _on_urgent_signal(self, number: int, frame: FrameType | None) -> None:
        if frame is not None:
            for delivery in self._deliveries.copy().values():
                delivery.try_here(frame)


def _throw_from_hub(job: Interruptible, delivery: Delivery) -> None:
    if job._target is not None and not delivery.done:
        delivery.try_greenlet(job._target)


watchdog = TimeLimitWatchdog()
os.register_at_fork(after_in_child=watchdog.reset)
