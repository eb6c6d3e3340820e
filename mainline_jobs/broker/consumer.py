"""A group as Dramatiq's own worker wants it. That worker brings the threads, which its queues share."""

from collections.abc import Iterable
from queue import Empty

import dramatiq

from mainline_jobs.execution.claim import Claim
from mainline_jobs.execution.executor import Executor, outcome_of
from mainline_jobs.worker.group import Group


class Consumer(dramatiq.Consumer):
    def __init__(self, group: Group, executor: Executor, timeout: float) -> None:
        self._group = group
        self._executor = executor
        self._timeout = timeout

    def __next__(self) -> Claim | None:
        try:
            claim = self._group.ready.get(timeout=self._timeout)
        except Empty:
            return None
        if claim is not None and (undecodable := self._executor.open(claim)):
            claim.settle(undecodable)
            return None
        return claim

    def ack(self, message: dramatiq.MessageProxy) -> None:
        # To the claim's own group: Dramatiq's worker replaces a paused consumer, and acks with the new one.
        assert isinstance(message, Claim)
        message.settle(outcome_of(message))

    def nack(self, message: dramatiq.MessageProxy) -> None:
        message.fail()
        self.ack(message)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for claim in messages:
            assert isinstance(claim, Claim)
            claim.hand_back()

    def close(self) -> None:
        self._group.drain()
        self._group.flush(timeout=5)
