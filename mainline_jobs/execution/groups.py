"""Dramatiq's group callbacks, counted in the job's own database."""

from collections.abc import Iterator
from typing import Any

import dramatiq
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits import RateLimiterBackend

from mainline_jobs.sending.sender import Sender


class GroupCompletion(GroupCallbacks):
    """Counts a group down in the transaction of each job's outcome, so its callbacks are sent once."""

    def __init__(self, sender: Sender) -> None:
        super().__init__(_Barriers(sender))  # type: ignore[no-untyped-call]
        self._sender = sender

    def after_process_message(
        self, broker: dramatiq.Broker, message: Any, *, result: object = None, exception: object = None
    ) -> None:
        if exception is None and (key := message.options.get("group_completion_uuid")):
            callbacks: Iterator[dramatiq.Message[Any]] = (
                dramatiq.Message(**fields) for fields in message.options["group_completion_callbacks"]
            )
            message.barrier = (key, [self._sender.prepare(callback)[1] for callback in callbacks])


class _Barriers(RateLimiterBackend):
    """The one call that `group.run` makes."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def add(self, key: str, value: int, ttl: int) -> bool:
        self._sender.writer.create_barrier(key, value)
        return True
