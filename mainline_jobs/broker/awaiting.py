"""Dramatiq's actor and message, with twins of their blocking calls for an event loop."""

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
    """What an awaited send returns: a message like any other, whose result can be awaited."""

    @staticmethod
    def of(message: dramatiq.Message[R]) -> "SentMessage[R]":
        sent = object.__new__(SentMessage)
        vars(sent).update(vars(message))
        return sent

    async def aget_result(self, *, block: bool = False, timeout: float | timedelta | None = None) -> R:
        """As `get_result`, which also asks the global broker."""
        return cast(R, await aget_result(dramatiq.get_broker(), self, block, timeout))

    def __eq__(self, other: object) -> bool:
        # A dataclass equals only its own class.
        return vars(self) == vars(other) if isinstance(other, dramatiq.Message) else NotImplemented


class Actor(dramatiq.Actor[P, R]):
    """What `@actor` makes. An `actor_class` of your own can extend it."""

    if TYPE_CHECKING:  # Dramatiq's own annotations refuse a list of arguments.

        def message_with_options(
            self, *, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None, **options: Any
        ) -> dramatiq.Message[R]: ...

        def send_with_options(
            self,
            *,
            args: Iterable[Any] = (),
            kwargs: dict[str, Any] | None = None,
            delay: float | timedelta | None = None,
            **options: Any,
        ) -> dramatiq.Message[R]: ...

    else:
        message_with_options = new_message

    async def asend(self, /, *args: P.args, **kwargs: P.kwargs) -> SentMessage[R]:
        return await self.asend_with_options(args=args, kwargs=kwargs)

    async def asend_with_options(
        self,
        *,
        args: Iterable[Any] = (),
        kwargs: dict[str, Any] | None = None,
        delay: float | timedelta | None = None,
        **options: Any,
    ) -> SentMessage[R]:
        message = self.message_with_options(args=args, kwargs=kwargs, **options)
        if aenqueue := getattr(self.broker, "aenqueue", None):
            return cast("SentMessage[R]", await aenqueue(message, delay=delay))
        # Another broker, such as the stub in an app's tests.
        wait = None if delay is None else int(milliseconds("delay", delay))
        return SentMessage.of(await asyncio.to_thread(self.broker.enqueue, message, delay=wait))


async def aget_result(
    broker: dramatiq.Broker, message: Any, block: bool, timeout: float | timedelta | None
) -> Any:
    """It holds a thread and a connection only for each look, so any number can wait at once."""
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
