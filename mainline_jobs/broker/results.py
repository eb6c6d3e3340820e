"""Dramatiq's results, kept in the job's own database and written with its outcome."""

import time
from typing import Any

from dramatiq.results import ResultBackend, ResultFailure, ResultMissing, ResultTimeout
from dramatiq.results.backend import DEFAULT_TIMEOUT

from mainline_jobs import encoding
from mainline_jobs.execution.claim import Claim
from mainline_jobs.kinds import result_text
from mainline_jobs.model import Failure
from mainline_jobs.names import Kinds
from mainline_jobs.options import job_id, milliseconds
from mainline_jobs.store import results
from mainline_jobs.store.shards import Shards


class ResultStore(ResultBackend):
    def __init__(self, shards: Shards, kinds: Kinds) -> None:
        super().__init__()
        self._shards = shards
        self._kinds = kinds

    def get_result(self, message: Any, *, block: bool = False, timeout: int | None = None) -> Any:
        seconds = milliseconds("timeout", DEFAULT_TIMEOUT if timeout is None else timeout) / 1000
        deadline = time.monotonic() + seconds
        pause = 0.005
        database, id = self._shards.current, job_id(message)
        if (found := results.read(database, id)) is None:
            self._shards.check_jobs(database, [id])
        while found is None:
            if not block:
                raise ResultMissing(message)
            if (left := deadline - time.monotonic()) <= 0:
                raise ResultTimeout(message)
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.25)
            found = results.read(database, id)
        if isinstance(found, Failure):
            raise ResultFailure(f"actor raised {found.type}: {found.message}", found.type, found.message)
        return self.value_of(found)

    def value_of(self, returned: results.Returned) -> Any:
        value = self._kinds.result(returned.kind, returned.text)
        return value if encoding.is_typed(returned.text) else self.unwrap_result(value)

    def store_result(self, message: Any, result: Any, ttl: int) -> None:
        text = result_text(self._kinds, message.actor_name, result)
        if isinstance(message, Claim) and not message.settled:
            message.result = (text, ttl / 1000)
        else:
            results.write(self._shards.current, job_id(message), text, ttl / 1000)

    def store_exception(self, message: Any, exception: BaseException, ttl: int) -> None:
        """Do nothing: a dead job's error is stored with its attempt, even after a crash."""
