"""Controlled: the only stretch in which cancellation, the time limit and shutdown can interrupt."""

from asyncio import CancelledError
from functools import partial
from math import inf
from time import perf_counter

from dramatiq.middleware import Interrupt, TimeLimitExceeded

from ..coroutines import Task
from ..interrupts import watchdog
from ..job import Job


def controlled(job: Job) -> object:
    if job.refusal is not None:
        raise job.refusal
    fn, is_async, args, kwargs, time_limit = job._call
    if not watchdog.started:
        watchdog.start()
    job._deadline = deadline = perf_counter() + time_limit / 1000
    watchdog.running.add(job)
    try:
        if deadline < watchdog.wake_at:
            watchdog.wake_by(deadline)
        if is_async:
            return _await(job, Task(job.queue, partial(fn, *args, **kwargs)))
        try:
            job._target = watchdog.current_target()
            if job._interrupt is not None:
                raise job._interrupt
            return fn(*args, **kwargs)
        finally:
            # CPython delivers an interrupt only at a call or a loop's end, so there must be neither
            # from here until the lock is held. By then every sender has finished or will find no target.
            job._target = None
            if job._interrupt is not None:
                try:
                    with watchdog.lock:
                        pass
                    _receive_late_interrupt()
                except Interrupt:
                    pass
    except TimeLimitExceeded as error:
        # An interrupt is raised as a bare class. The unit shows up a limit that was meant as seconds.
        error.args = error.args or (f"It ran past its time limit of {time_limit:,.0f} ms.",)
        raise
    finally:
        job._target = None
        job._deadline = inf
        watchdog.running.discard(job)


def _receive_late_interrupt() -> None:
    """Entering any Python function delivers the interrupt that is pending for this thread."""


def _await(job: Job, task: Task) -> object:
    """The task is interrupted, never the thread, which keeps its place in the budget until the task ends."""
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
