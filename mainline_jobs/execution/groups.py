"""The members of groups that schema version 1 sent, whose messages carry the group's callbacks."""

from collections.abc import Iterator
from typing import Any

import dramatiq
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits import RateLimiterBackend

from mainline_jobs.sending.sender import Sender


class GroupCompletion(GroupCallbacks):
    """Counts such a group down in the transaction of each job's outcome, so its callbacks are sent once."""

    def __init__(self, sender: Sender) -> None:
        super().__init__(RateLimiterBackend())  # type: ignore[no-untyped-call]
        self._sender = sender

    def after_process_message(
        self, broker: dramatiq.Broker, message: Any, *, result: object = None, exception: object = None
    ) -> None:
        if exception is None and (key := message.options.get("group_completion_uuid")):
            callbacks: Iterator[dramatiq.Message[Any]] = (
                dramatiq.Message(**fields) for fields in message.options["group_completion_callbacks"]
            )
            message.barrier = (key, [self._sender.prepare(callback)[1] for callback in callbacks])
