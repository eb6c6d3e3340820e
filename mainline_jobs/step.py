"""Durable steps. A job runs again from the top after each wait or failure, and its steps are not done again.

A step is known by its name, and by how many steps of that name the run has reached before it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, ParamSpec, TypeVar, cast, overload

import dramatiq

from mainline_jobs.errors import OptionError, StepError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.steps import waiting
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.running import StepRun, inside
from mainline_jobs.store.steps import Sort, StepKey
from mainline_middleware import Suspend, current_job

__all__ = ["acall", "arun", "asleep", "await_for", "call", "run", "sleep", "wait_for"]

P = ParamSpec("P")
R = TypeVar("R")


def run(name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `fn` and store its result, or return the result that an earlier run stored.

    Inside `broker.using`, the result is stored in that transaction, so what `fn` writes there happens once.
    """
    _check_callable(name, fn)
    return cast(R, StepRun(*_reach("run", name), fn, args, kwargs).run())


def sleep(name: str, duration: timedelta | datetime) -> None:
    """Give up the thread for so long, or until then. The time is fixed when the step is first reached."""
    waiting.check_due("a sleep", duration)
    waiting.wait(*_reach("sleep", name), duration)


def wait_for(name: str, *, timeout: timedelta | datetime | None = None) -> Any:
    """Give up the thread until `broker.signal` sends this name. Returns its payload, unless it times out."""
    if timeout is not None:
        waiting.check_due("timeout", timeout)
    return waiting.wait(*_reach("wait_for", name), timeout)


def call(name: str, messages: Iterable[dramatiq.Message[R]], *, return_exceptions: bool = False) -> list[R]:
    """Send jobs once, give up the thread until all have ended, and return their results in order.

    For one that is not done, ResultFailure is raised, or with `return_exceptions` returned in its place.
    """
    return waiting.call(*_reach("call", name), messages, return_exceptions)


@overload
async def arun(name: str, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
async def arun(name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
async def arun(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `run`. `fn` is called on the event loop, and what it returns is awaited if it can be."""
    _check_callable(name, fn)
    journal, key = _reach("run", name, awaited=True)
    return await _under_way(journal, StepRun(journal, key, fn, args, kwargs).arun())


async def asleep(name: str, duration: timedelta | datetime) -> None:
    waiting.check_due("a sleep", duration)
    await _off_the_loop("sleep", name, waiting.wait, duration)


async def await_for(name: str, *, timeout: timedelta | datetime | None = None) -> Any:
    if timeout is not None:
        waiting.check_due("timeout", timeout)
    return await _off_the_loop("wait_for", name, waiting.wait, timeout)


async def acall(
    name: str, messages: Iterable[dramatiq.Message[R]], *, return_exceptions: bool = False
) -> list[R]:
    return await _off_the_loop("call", name, waiting.call, messages, return_exceptions)


def _check_callable(name: str, fn: object) -> None:
    if not callable(fn):
        raise OptionError(
            f"step {name!r} takes a function, not a {type(fn).__name__}. "
            "Write step.run(name, fn, argument), not step.run(name, fn(argument))."
        )


def _reach(sort: Sort, name: str, *, awaited: bool = False) -> tuple[Journal, StepKey]:
    check_step_name(name)
    job = current_job()
    if job is None or not isinstance(job.message, Claim):
        raise StepError(
            f"step {name!r} is outside a job. Send the actor instead of calling it; a test can then run it "
            "with the sandbox's drain(). A thread that a job starts needs contextvars.copy_context().run."
        )
    if outer := inside.get():
        raise StepError(
            f"step {name!r} is inside step {outer!r}, where a later run would not reach it. Move it out."
        )
    if job.is_async and not awaited and _on_the_loop():
        raise StepError(f"step.{sort} would block every async job. Use `await step.a{sort}({name!r}, ...)`.")
    journal = job.message.open_journal()
    journal.branches.reach(sort, name, asyncio.current_task() if awaited else threading.get_ident())
    return journal, journal.number(sort, name)


def _on_the_loop() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


async def _off_the_loop(sort: Sort, name: str, work: Callable[..., R], *args: object) -> R:
    journal, key = _reach(sort, name, awaited=True)
    return await _under_way(journal, journal.database.in_thread(lambda: work(journal, key, *args)))


async def _under_way(journal: Journal, work: Awaitable[R]) -> R:
    """A step suspends the job only once those beside it have been stored, or they would run again."""
    journal.busy += 1
    try:
        try:
            return await work
        finally:
            journal.busy -= 1
    except Suspend:
        await asyncio.sleep(0)
        while journal.busy:
            await asyncio.sleep(0.005)
        raise
