"""Dramatiq's results and group callbacks, kept in the job's own database and written with its outcome."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import dramatiq
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits import RateLimiterBackend
from dramatiq.results import ResultBackend, ResultFailure, ResultMissing, ResultTimeout
from dramatiq.results.backend import DEFAULT_TIMEOUT

from mainline_jobs.broker import encoding
from mainline_jobs.broker.claim import Claim
from mainline_jobs.broker.options import job_id, milliseconds
from mainline_jobs.model import Failure
from mainline_jobs.store import Database, results

if TYPE_CHECKING:
    from mainline_jobs.broker.sender import Sender


class ResultStore(ResultBackend):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def get_result(self, message: Any, *, block: bool = False, timeout: int | None = None) -> Any:
        patience = milliseconds("timeout", DEFAULT_TIMEOUT if timeout is None else timeout) / 1000
        deadline = time.monotonic() + patience
        pause = 0.005
        while (found := results.read(self._database, job_id(message))) is None:
            if not block:
                raise ResultMissing(message)
            if (left := deadline - time.monotonic()) <= 0:
                raise ResultTimeout(message)
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.25)
        if isinstance(found, Failure):
            raise ResultFailure(f"actor raised {found.type}: {found.message}", found.type, found.message)
        return self.unwrap_result(encoding.decode(found))

    def store_result(self, message: Any, result: Any, ttl: int) -> None:
        text = encoding.encode_result(message.actor_name, result)
        if isinstance(message, Claim) and not message.settled:
            message.result = (text, ttl / 1000)
        else:
            results.write(self._database, job_id(message), text, ttl / 1000)

    def store_exception(self, message: Any, exception: BaseException, ttl: int) -> None:
        """A dead job's error is already on record, also when it died in a crash."""


class GroupCompletion(GroupCallbacks):
    """Counts a group down in the transaction of each job's outcome, so its callbacks are sent once."""

    def __init__(self, sender: "Sender") -> None:
        super().__init__(_Barriers(sender))  # type: ignore[no-untyped-call]
        self._sender = sender

    def after_process_message(
        self, broker: dramatiq.Broker, message: Any, *, result: object = None, exception: object = None
    ) -> None:
        if exception is None and (key := message.options.get("group_completion_uuid")):
            callbacks: Iterator[dramatiq.Message[Any]] = (
                dramatiq.Message(**fields) for fields in message.options["group_completion_callbacks"]
            )
            message.barrier = (key, [self._sender.prepare(callback, None)[1] for callback in callbacks])


class _Barriers(RateLimiterBackend):
    """The one call that `group.run` makes."""

    def __init__(self, sender: "Sender") -> None:
        self._sender = sender

    def add(self, key: str, value: int, ttl: int) -> bool:
        self._sender.create_barrier(key, value)
        return True
