"""Steps let a job resume where it stopped, and wait without holding a thread.

A job with steps runs again from the top after each wait, retry, deploy or crash. Steps that have ended give
their stored values and errors again, in the same order, without running.

A step is identified by its name, and by how many steps of that name the run has reached before it. A name is
1 to 200 printable characters, and any other raises `OptionError`. Steps are pruned with their job. A finished
message that is sent again starts with no steps, and its earlier errors keep only their types.

Any step may raise `Cancelled`. In an `except` or `finally` block, even one that holds a fallback, only a wait
for a signal or an event does, and a second cancel does nothing.

In an async job, use the functions whose names start with `a`. The job is suspended once its tasks have
nothing else to do, and wakes for the first of its waits. A task that nothing awaits gets two seconds to reach
a step.

A step outside a job raises `StepError`. So does anything that would keep a replay from being exact, and the
job is then dead at once:

- A step's arguments differ from the stored ones, or it has moved among the steps of its name. Only arguments
  that are data are compared, so a connection or a client may differ.
- A value cannot be stored, or no longer fits its annotation.
- A replay reads an attribute of an error that is not plain data.
- An error from outside any step led to a step, such as a refund, and the replay does not meet that error.
- A step ends its own transaction, `broker.using` has none open, or the job waits before it commits a step.
- A step is in a transaction on another database than its job's, or inside `broker.shard` for another shard.
- A replay repeats a rollback by failing the commit with SQLSTATE 40001, and the job does not catch that.
- The job catches `BaseException` around a savepoint, and commits a transaction that a backoff had to undo.
- A cancel interrupted over two seconds of code between steps, and the clean-up then needs a replay.
- Steps nest, number over 100,000, or run side by side on an event loop that the job made itself.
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
from mainline_jobs.steps.waiting import WaitSpec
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
    """The options of `with_options`, which describes them."""

    max_retries: int | None
    min_backoff: timedelta | float
    max_backoff: timedelta | float
    retry_when: Callable[[int, Any], object]
    throws: type[BaseException] | tuple[type[BaseException], ...]
    time_limit: timedelta | float


class StepRunner:
    """What `with_options` returns. `step.run` and `step.arun` are these methods with no options."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def run(self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `fn` and store its result, or give the result or final error that an earlier run stored.

        `fn` runs at least once. Inside `broker.using` or Django's `atomic()`, the result is stored in that
        transaction, so what `fn` writes there commits exactly once, and not at all if `fn` fails.

        Args:
            name: The step's name.
            fn: A blocking function. Its result is stored as an actor's is, and is restored to the type of its
                return annotation.
            *args: Passed to `fn`.
            **kwargs: Passed to `fn`.

        Returns:
            The result of `fn` as it was stored, so that the first run and its replays see the same value.

        Raises:
            OptionError: `fn` is not callable.
            StepError: The step cannot be stored or replayed, as listed for this module.
        """
        _check_callable(name, fn)
        result: R = StepRun(_journal("run", name), self._policy, fn, args, kwargs).run(name)
        return result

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
        """The async version of `run`. `fn` is called on the event loop, and awaited if it is async."""
        _check_callable(name, fn)
        # This method is not a coroutine, so that it can inspect the caller's frames even if another task
        # awaits the result.
        inputs.note_scope(fn)
        return AsyncStepRun(_journal("run", name, awaited=True), self._policy, fn, args, kwargs).arun(
            name, cleanup.is_cleaning_up()
        )


_plain = StepRunner(Policy())
run = _plain.run
arun = _plain.arun


def with_options(**options: Unpack[Options]) -> StepRunner:
    """Give one step its own retries or time limit: `step.with_options(max_retries=5).run(...)`.

    With any option but `time_limit`, the step is retried before the job sees its error, in place of the job's
    own retries. A backoff holds no thread and uses none of the job's attempts. In a transaction, it rolls
    that back, and the transaction's earlier steps run again.

    Times are timedeltas or milliseconds.

    | Option | Default | Meaning |
    |---|---|---|
    | `max_retries` | 24, or no limit with `retry_when` | The most retries. `None` is no limit |
    | `min_backoff` | 15 seconds | The first backoff, which doubles with each retry |
    | `max_backoff` | 7 days | The longest backoff, at most 7 days |
    | `retry_when` | | Given the retries so far and the error, returns whether to retry |
    | `throws` | | An exception class, or a tuple of them, that is never retried |
    | `time_limit` | None | How long each try may run before it raises `TimeoutError` |

    Returns:
        An object with the methods `run` and `arun`.

    Raises:
        OptionError: An option is unknown, or its value is invalid.
    """
    return StepRunner(Policy.of(options))


def sleep(name: str, duration: Due) -> None:
    """Suspend the job for a time. The time is fixed when the step is first reached, and a retry keeps it.

    Args:
        name: The step's name.
        duration: A timedelta of up to 100 years, or a datetime with a timezone to sleep until.

    Raises:
        OptionError: `duration` is anything else.
    """
    _wait("sleep", name, _sleep(duration))


def wait_for(name: str, *, timeout: Due | None = None) -> Any:
    """Suspend the job until `broker.signal` sends it a signal of this name.

    Signals of one name are taken in order, each once, however early they were sent. One that comes after the
    timeout is left for the next wait. One for a dead job is kept for its retry.

    Args:
        name: The name of the step and of the signal.
        timeout: A timedelta, or a datetime with a timezone. By default the wait has no end.

    Returns:
        The signal's payload.

    Raises:
        TimeoutError: No signal came in time.
    """
    return _wait("wait_for", name, _until(timeout))


def wait_for_any(name: str, signals: Iterable[str], *, timeout: Due | None = None) -> tuple[str, Any]:
    """Suspend the job until it is sent any one of several signals.

    Args:
        name: The step's name.
        signals: The signals' names, such as `["approve", "reject"]`.
        timeout: As for `wait_for`.

    Returns:
        The name and payload of the first signal.

    Raises:
        TimeoutError: No signal came in time.
        OptionError: `signals` is empty, or is a string.
    """
    return cast("tuple[str, Any]", _wait("wait_for_any", name, _any_of(signals, timeout)))


def wait_for_event(name: str, *, timeout: Due | None = None) -> Any:
    """Suspend the job until `broker.set_event` has set this event, which it may have done already.

    Any number of jobs may wait for one event. The first payload of a name stays for `Timings.keep`, or until
    its tenant is erased.

    Args:
        name: The name of the step and of the event.
        timeout: As for `wait_for`.

    Returns:
        The event's payload.

    Raises:
        TimeoutError: The event was not set in time.
    """
    return _wait("wait_for_event", name, _until(timeout))


@overload
def call(name: str, messages: Messages[R], *, return_exceptions: Literal[False] = False) -> list[R]: ...
@overload
def call(name: str, messages: Messages[R], *, return_exceptions: bool) -> list[R | ResultFailure]: ...
def call(name: str, messages: Messages[Any], *, return_exceptions: bool = False) -> Any:
    """Send child jobs once, suspend the job until all have ended, and return their results.

    Children inherit the job's tenant, and need no `store_results`. Cancelling or discarding the parent
    cancels its unfinished children, and resuming it brings those back. If an operator retries a failed child,
    the parent's next attempt waits for it again.

    Args:
        name: The step's name.
        messages: One `actor.message(...)` for each child.
        return_exceptions: Return each `ResultFailure` in its child's place, instead of raising the first.

    Returns:
        The children's results, in the order of `messages`.

    Raises:
        ResultFailure: A child did not end as done. Its error is in `orig_exc_type` and `orig_exc_msg`.
        OptionError: A message has a `unique_key`, or is given twice.
    """
    return _wait("call", name, _children(name, messages, return_exceptions))


async def asleep(name: str, duration: Due) -> None:
    """The async version of `sleep`."""
    await _await("sleep", name, _sleep(duration))


async def await_for(name: str, *, timeout: Due | None = None) -> Any:
    """The async version of `wait_for`."""
    return await _await("wait_for", name, _until(timeout))


async def await_for_any(name: str, signals: Iterable[str], *, timeout: Due | None = None) -> tuple[str, Any]:
    """The async version of `wait_for_any`."""
    return cast("tuple[str, Any]", await _await("wait_for_any", name, _any_of(signals, timeout)))


async def await_for_event(name: str, *, timeout: Due | None = None) -> Any:
    """The async version of `wait_for_event`."""
    return await _await("wait_for_event", name, _until(timeout))


@overload
async def acall(
    name: str, messages: Messages[R], *, return_exceptions: Literal[False] = False
) -> list[R]: ...
@overload
async def acall(name: str, messages: Messages[R], *, return_exceptions: bool) -> list[R | ResultFailure]: ...
async def acall(name: str, messages: Messages[Any], *, return_exceptions: bool = False) -> Any:
    """The async version of `call`. If an asyncio timeout ends the wait, the children run on."""
    return await _await("call", name, _children(name, messages, return_exceptions))


def _wait(sort: Sort, name: str, terms: WaitSpec) -> Any:
    return waiting.wait(_journal(sort, name), sort, name, terms)


def _await(sort: Sort, name: str, terms: WaitSpec) -> Awaitable[Any]:
    return async_running.wait(_journal(sort, name, awaited=True), sort, name, terms)


def _sleep(duration: Due) -> WaitSpec:
    waiting.check_due("a sleep", duration)
    return WaitSpec(duration, cleaning_up=cleanup.is_cleaning_up())


def _until(timeout: Due | None) -> WaitSpec:
    if timeout is not None:
        waiting.check_due("timeout", timeout)
    return WaitSpec(timeout)


def _any_of(signals: Iterable[str], timeout: Due | None) -> WaitSpec:
    names = [] if isinstance(signals, str) or not isinstance(signals, Iterable) else list(signals)
    if not names:
        raise OptionError(
            f'wait_for_any takes a list of signals, such as ["approve", "reject"], not {signals!r:.80}.'
        )
    for name in names:
        check_step_name(name)
    return _until(timeout)._replace(signals=names)


def _children(name: str, messages: Iterable[dramatiq.Message[Any]], return_exceptions: bool) -> WaitSpec:
    children = waiting.check_children(name, messages)
    return WaitSpec(
        messages=children, return_exceptions=return_exceptions, cleaning_up=cleanup.is_cleaning_up()
    )


def _check_callable(name: str, fn: object) -> None:
    if not callable(fn):
        raise OptionError(
            f"step {name!r} takes a function, not a {type(fn).__name__}. "
            "Write step.run(name, fn, argument), not step.run(name, fn(argument))."
        )


def _journal(sort: Sort, name: str, *, awaited: bool = False) -> Journal:
    """Return the current job's journal, after checking that a step is allowed here."""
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
