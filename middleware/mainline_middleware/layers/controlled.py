"""The innermost layer, which calls the actor. Only here can a cancel, time limit or shutdown interrupt."""

from asyncio import CancelledError
from functools import partial
from math import inf
from time import perf_counter

from dramatiq.middleware import Interrupt, TimeLimitExceeded

from ..coroutines import Task
from ..fibers import off_loop
from ..interrupts import watchdog
from ..job import Job


def controlled(job: Job) -> object:
    if job.refusal is not None:
        raise job.refusal
    fn, args, kwargs, time_limit = job._call
    if not watchdog.started:
        watchdog.start()
    job._deadline = deadline = perf_counter() + time_limit / 1000
    watchdog.running.add(job)
    try:
        if deadline < watchdog.wake_at:
            watchdog.wake_by(deadline)
        if job.is_async:
            return _await(job, Task(job.queue, job, partial(fn, job, args, kwargs), lend_thread=True))
        try:
            job._target = watchdog.current_target()
            if job._interrupt is not None:
                raise job._interrupt
            return fn(*args, **kwargs)
        finally:
            # No interrupt may be raised after this block. CPython raises a pending one only after a call, at
            # a function's start or at a loop's end, and there is none of those from here until the lock is
            # held. By then every sender has either sent, or will find no target. A `with` would leak the lock
            # on Python 3.14, which can raise between `__enter__` and the block.
            job._target = None
            if job._interrupt is not None:
                try:
                    try:
                        watchdog.lock.acquire()
                    finally:
                        watchdog.lock.release()
                    _receive_late_interrupt()
                    missed = job._delivery is not None and not job._delivery.done
                except Interrupt:
                    missed = True
                # If we signalled the job's programs and it never saw its interrupt, it may have mistaken a
                # killed program for a finished one. It must not count as done.
                if missed and any(programs.kill_at < inf for programs in job._programs):
                    raise job._interrupt
    except TimeLimitExceeded as error:
        # An interrupt arrives with no text. Naming the unit helps someone who meant the limit as seconds.
        error.args = error.args or (f"It ran past its time limit of {time_limit:,.0f} ms.",)
        raise
    finally:
        job._target = None
        job._deadline = inf
        watchdog.running.discard(job)
        if job._interrupt is not None:
            for programs in job._programs:
                off_loop(programs.end)


def _receive_late_interrupt() -> None:
    """Entering any Python function delivers the interrupt that is pending for this thread."""


def _await(job: Job, task: Task) -> object:
    """Run an async job's task, and wait for it to end. An interrupt cancels the task, never the waiter."""
    job._target = task
    if job._interrupt is not None:
        task.cancel()
    task.start()
    task.wait()
    try:
        return task.result()
    except CancelledError as error:
        if job._interrupt is None:
            raise
        raise job._interrupt from error
