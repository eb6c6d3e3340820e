"""Durable steps. A job runs again from the top after each wait or failure, and its steps are not done again.

A step is known by its name, and by how many steps of that name the run has reached before it. Each function
has an awaited twin, whose name starts with `a`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import datetime, timedelta
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

import dramatiq
from dramatiq.results import ResultFailure

from mainline_jobs.errors import OptionError, StepError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.steps import async_running, cleanup, inputs, waiting
from mainline_jobs.steps.async_running import AsyncStepRun
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.policy import Policy
from mainline_jobs.steps.running import StepRun, inside
from mainline_jobs.steps.waiting import WaitTerms
from mainline_jobs.store.steps import Sort
from mainline_middleware import current_job

__all__ = [
    "acall",
    "arun",
    "asleep",
    "await_for",
    "await_for_any",
    "await_for_event",
    "call",
    "run",
    "sleep",
    "wait_for",
    "wait_for_any",
    "wait_for_event",
    "with_options",
]

P = ParamSpec("P")
R = TypeVar("R")
Due = timedelta | datetime
Messages = Iterable[dramatiq.Message[R]]


class Options(TypedDict, total=False):
    """As an actor's. A time is a timedelta or a number of milliseconds."""

    max_retries: int | None
    min_backoff: timedelta | float
    max_backoff: timedelta | float
    retry_when: Callable[[int, Any], object]
    throws: type[BaseException] | tuple[type[BaseException], ...]
    time_limit: timedelta | float


class StepRunner:
    """`run` and `arun`, with the options that `with_options` was given."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def run(self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `fn` and store its result, or give the result or the error that an earlier run stored.

        Inside `broker.using`, the result is stored in that transaction, so what `fn` writes there happens
        once.
        """
        _check_callable(name, fn)
        return cast(R, StepRun(_journal("run", name), self._policy, fn, args, kwargs).run(name))

    @overload
    def arun(
        self, name: str, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def arun(
        self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    def arun(
        self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """As `run`. `fn` is called on the event loop, and what it returns is awaited if it can be."""
        _check_callable(name, fn)
        # Not a coroutine itself, so that the caller is still on the stack if another task is to await it.
        inputs.note_scope(fn)
        return AsyncStepRun(_journal("run", name, awaited=True), self._policy, fn, args, kwargs).arun(
            name, cleanup.is_cleaning_up()
        )


_plain = StepRunner(Policy())
run = _plain.run
arun = _plain.arun


def with_options(**options: Unpack[Options]) -> StepRunner:
    """Give one step retries or a time limit of its own: `step.with_options(max_retries=5).run(...)`.

    Its backoff holds no thread, and uses none of the job's attempts. Past its time limit it raises
    TimeoutError.
    """
    return StepRunner(Policy.of(options))


def sleep(name: str, duration: Due) -> None:
    """Give up the thread for so long, or until then. The time is fixed when the step is first reached."""
    _wait("sleep", name, _sleep(duration))


def wait_for(name: str, *, timeout: Due | None = None) -> Any:
    """Give up the thread until `broker.signal` sends this name.

    Returns its payload, or raises TimeoutError.
    """
    return _wait("wait_for", name, _until(timeout))


def wait_for_any(name: str, signals: Iterable[str], *, timeout: Due | None = None) -> tuple[str, Any]:
    """As `wait_for`, for whichever of these signals comes first. Returns its name and its payload."""
    return cast("tuple[str, Any]", _wait("wait_for_any", name, _any_of(signals, timeout)))


def wait_for_event(name: str, *, timeout: Due | None = None) -> Any:
    """As `wait_for`, for what `broker.set_event` has set or will set. Any number of jobs may wait for it."""
    return _wait("wait_for_event", name, _until(timeout))


@overload
def call(name: str, messages: Messages[R], *, return_exceptions: Literal[False] = False) -> list[R]: ...
@overload
def call(name: str, messages: Messages[R], *, return_exceptions: bool) -> list[R | ResultFailure]: ...
def call(name: str, messages: Messages[Any], *, return_exceptions: bool = False) -> Any:
    """Send jobs once, give up the thread until all have ended, and return their results in order.

    For one that is not done, ResultFailure is raised, or with `return_exceptions` returned in its place.
    """
    return _wait("call", name, _children(name, messages, return_exceptions))


async def asleep(name: str, duration: Due) -> None:
    await _await("sleep", name, _sleep(duration))


async def await_for(name: str, *, timeout: Due | None = None) -> Any:
    return await _await("wait_for", name, _until(timeout))


async def await_for_any(name: str, signals: Iterable[str], *, timeout: Due | None = None) -> tuple[str, Any]:
    return cast("tuple[str, Any]", await _await("wait_for_any", name, _any_of(signals, timeout)))


async def await_for_event(name: str, *, timeout: Due | None = None) -> Any:
    return await _await("wait_for_event", name, _until(timeout))


@overload
async def acall(
    name: str, messages: Messages[R], *, return_exceptions: Literal[False] = False
) -> list[R]: ...
@overload
async def acall(name: str, messages: Messages[R], *, return_exceptions: bool) -> list[R | ResultFailure]: ...
async def acall(name: str, messages: Messages[Any], *, return_exceptions: bool = False) -> Any:
    return await _await("call", name, _children(name, messages, return_exceptions))


def _wait(sort: Sort, name: str, terms: WaitTerms) -> Any:
    return waiting.wait(_journal(sort, name), sort, name, terms)


def _await(sort: Sort, name: str, terms: WaitTerms) -> Awaitable[Any]:
    return async_running.wait(_journal(sort, name, awaited=True), sort, name, terms)


def _sleep(duration: Due) -> WaitTerms:
    waiting.check_due("a sleep", duration)
    return WaitTerms(duration, cleaning_up=cleanup.is_cleaning_up())


def _until(timeout: Due | None) -> WaitTerms:
    if timeout is not None:
        waiting.check_due("timeout", timeout)
    return WaitTerms(timeout)


def _any_of(signals: Iterable[str], timeout: Due | None) -> WaitTerms:
    names = [] if isinstance(signals, str) or not isinstance(signals, Iterable) else list(signals)
    if not names:
        raise OptionError(
            f'wait_for_any takes a list of signals, such as ["approve", "reject"], not {signals!r:.80}.'
        )
    for name in names:
        check_step_name(name)
    return _until(timeout)._replace(signals=names)


def _children(name: str, messages: Iterable[dramatiq.Message[Any]], return_exceptions: bool) -> WaitTerms:
    children = waiting.check_children(name, messages)
    return WaitTerms(
        messages=children, return_exceptions=return_exceptions, cleaning_up=cleanup.is_cleaning_up()
    )


def _check_callable(name: str, fn: object) -> None:
    if not callable(fn):
        raise OptionError(
            f"step {name!r} takes a function, not a {type(fn).__name__}. "
            "Write step.run(name, fn, argument), not step.run(name, fn(argument))."
        )


def _journal(sort: Sort, name: str, *, awaited: bool = False) -> Journal:
    check_step_name(name)
    job = current_job()
    if job is None or not isinstance(job.message, Claim):
        raise StepError(
            f"step {name!r} is outside a job. Send the actor instead of calling it; a test can then run it "
            "with the sandbox's drain(). A thread that a job starts needs contextvars.copy_context().run."
        )
    journal = job.message.open_journal()
    if outer := inside.get():
        journal.refuse(
            f"step {name!r} is inside step {outer!r}, where a later run would not reach it. Move it out."
        )
    if (shards := journal.shared.sender.writer.shards).away:
        journal.refuse(
            f"step {name!r} is inside broker.shard({shards.name!r}), but steps belong to their job's own "
            "shard. Move the block into the function of a step.run."
        )
    if job.is_async and not awaited and _on_the_loop():
        journal.refuse(f"step.{sort} would block every async job. Use `await step.a{sort}({name!r}, ...)`.")
    return journal


def _on_the_loop() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
