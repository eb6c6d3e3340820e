"""Our subclasses of Dramatiq's actor and message, which add an awaited twin for each blocking call."""

import asyncio
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import dramatiq
from dramatiq.results import ResultMissing, ResultTimeout
from dramatiq.results.backend import DEFAULT_TIMEOUT

from mainline_jobs.options import milliseconds
from mainline_jobs.sending.messages import new_message
from mainline_jobs.store.shards import Shards

P = ParamSpec("P")
R = TypeVar("R")


class SentMessage(dramatiq.Message[R]):
    """What an awaited send returns: a Dramatiq message whose result can also be awaited."""

    @staticmethod
    def of(message: dramatiq.Message[R]) -> "SentMessage[R]":
        sent = object.__new__(SentMessage)
        vars(sent).update(vars(message))
        return sent

    async def aget_result(self, *, block: bool = False, timeout: float | timedelta | None = None) -> R:
        """The awaited twin of `get_result`. It calls `Broker.aget_result` on the global broker."""
        return cast(R, await aget_result(dramatiq.get_broker(), self, block, timeout))

    def __eq__(self, other: object) -> bool:
        # The inherited comparison would find a plain Message unequal, because its class differs.
        return vars(self) == vars(other) if isinstance(other, dramatiq.Message) else NotImplemented


class Actor(dramatiq.Actor[P, R]):
    """What `@actor` returns: a Dramatiq actor that can also be sent from an event loop.

    `send(*args, **kwargs)` sends a job with no options, and `message(*args, **kwargs)` builds its message
    without sending it. Calling the actor runs its function directly. An `actor_class` of your own can extend
    this class.
    """

    if TYPE_CHECKING:  # These are declared again because Dramatiq's annotations refuse a list for `args`.

        def message_with_options(
            self, *, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None, **options: Any
        ) -> dramatiq.Message[R]:
            """Build a message to send later, with the arguments and options of `send_with_options`."""

        def send_with_options(
            self,
            *,
            args: Iterable[Any] = (),
            kwargs: dict[str, Any] | None = None,
            delay: float | timedelta | None = None,
            **options: Any,
        ) -> dramatiq.Message[R]:
            """Send a job with options. Outside a transaction, it is durable once this returns.

            A duration is a `timedelta` or a number of milliseconds. A key or tenant is a string of up to
            1,000 bytes, an integer or a UUID, and `7` is the same as `"7"`.

            Middleware may read any option, so an unknown one is kept and logged once. But it is refused if it
            is one typo away from a known option, or is another job system's name for one, such as
            `countdown`. To declare a name, add it to `broker.actor_options`.

            Args:
                args: The actor's positional arguments.
                kwargs: Its keyword arguments.
                delay: How long the job waits before it is ready, up to 100 years.

            Other Args:
                run_at (datetime): When the job is ready, in place of `delay`. It needs a timezone.
                priority (int): Lower runs first within a queue. The default is the actor's.
                queue (str): A declared queue to use in place of the kind's route. Retries stay there, while
                    callbacks and later pipeline steps follow their own routes.
                tenant (str | int | UUID | None): Whose job it is. The default is the running job's tenant,
                    and `None` gives it none. A group's callback gets the tenant that all of its members
                    share.
                after (list): Messages, job ids, pipelines or groups. The job is blocked until all are done.
                unique_key (str | int | UUID): While a job of this kind, tenant and key has not started, merge
                    the send into it. That job keeps its own arguments, queue and parents, and takes the
                    earlier time and the more urgent priority. Its `max_age` counts from the last send.
                debounce (timedelta | tuple): With `unique_key`, run the job once the key's sends have stopped
                    for this long, with the last one's message. The job keeps the first send's id and queue,
                    and the most urgent priority. `(quiet, at_most)` also sets the longest wait, by default
                    ten quiet periods. It is refused with `delay`, `run_at` or `after`, with a `max_age` that
                    is no longer than the quiet period, and in a stored schedule, a `step.call` or a group's
                    callback.
                idempotency_key (str | int | UUID): Store nothing if a job of this kind has the key, in any
                    state. It is refused with `unique_key` or a batch, and in a stored schedule or a
                    `step.call`. The send raises `DatabaseError` if another tenant's job has the key, or if a
                    job without the key has this message's id, as after `message.copy`.
                concurrency_key (str | int | UUID): Only one job of this kind and key runs at a time.
                cost (int): How much the job counts against each of its kind's rates, 1 by default. It is
                    refused if the kind has no rate or the cost could never fit, though a sender that has not
                    imported the actor cannot tell.
                pipe_ignore (bool): In a pipeline, do not pass the previous step's result to this one.
                **options: These overrule the actor's own: `max_retries`, `min_backoff`, `max_backoff`,
                    `time_limit`, `max_age`, `notify_shutdown`, `on_success`, `on_failure`,
                    `on_retry_exhausted`, `store_results` and `result_ttl`.

            Returns:
                The job's message. Its `message_id` is the job's id, a version 7 UUID. That starts with the
                time, so keep its end if you shorten it. A send that is merged at once returns the message of
                the job that it was merged into.

            Raises:
                RoutingError: The kind, a callback or a later pipeline step has no route, or the queue is not
                    declared.
                MessageError: An argument does not fit the actor's signature or cannot be encoded. Or the
                    message is over 16 MiB or 200 levels deep, or its pipeline has over 99 steps.
                OptionError: An option is misspelt, has an unusable value or conflicts with another.
                DatabaseUnavailable: The database did not answer within a few seconds.
                DatabaseError: The database refused the job.
            """

    else:
        message_with_options = new_message

    async def asend(self, /, *args: P.args, **kwargs: P.kwargs) -> SentMessage[R]:
        """The awaited twin of `send`."""
        return await self.asend_with_options(args=args, kwargs=kwargs)

    async def asend_with_options(
        self,
        *,
        args: Iterable[Any] = (),
        kwargs: dict[str, Any] | None = None,
        delay: float | timedelta | None = None,
        **options: Any,
    ) -> SentMessage[R]:
        """The awaited twin of `send_with_options`. `Broker.aenqueue` says how such sends are written."""
        message = self.message_with_options(args=args, kwargs=kwargs, **options)
        if aenqueue := getattr(self.broker, "aenqueue", None):
            return cast("SentMessage[R]", await aenqueue(message, delay=delay))
        # This is another broker, such as Dramatiq's stub in an app's tests.
        wait = None if delay is None else int(milliseconds("delay", delay))
        return SentMessage.of(await asyncio.to_thread(self.broker.enqueue, message, delay=wait))


async def aget_result(
    broker: dramatiq.Broker, message: Any, block: bool, timeout: float | timedelta | None
) -> Any:
    """Poll for a result. Only each query holds a thread and a connection, so any number can wait at once."""
    deadline = (
        time.monotonic() + milliseconds("timeout", DEFAULT_TIMEOUT if timeout is None else timeout) / 1000
    )
    backend = broker.get_results_backend()
    shards = getattr(broker, "shards", None)
    off_the_loop: Callable[..., Any] = (
        shards.current.in_thread if isinstance(shards, Shards) else asyncio.to_thread
    )
    pause = 0.005
    while True:
        try:
            return await off_the_loop(lambda: backend.get_result(message))
        except ResultMissing:
            if not block:
                raise
        if (left := deadline - time.monotonic()) <= 0:
            raise ResultTimeout(message)
        await asyncio.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.25)
