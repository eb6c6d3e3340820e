"""One queue's claims in one process. It holds the budget, whoever's threads run the jobs."""

import logging
import threading
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING

import dramatiq

from mainline_jobs.broker import encoding
from mainline_jobs.broker.claim import Claim
from mainline_jobs.broker.dispatcher import Dispatcher
from mainline_jobs.broker.membership import publish_registry, publish_schedules
from mainline_jobs.maintenance import Keeper
from mainline_jobs.model import Failure, Outcome
from mainline_jobs.store import Connection, workers
from mainline_middleware import Job, QueueReading, add_health_check, watch_queues

if TYPE_CHECKING:
    from mainline_jobs.broker.broker import Broker

logger = logging.getLogger("mainline_jobs.worker")


class Consumer(dramatiq.Consumer):
    """`add_threads` is given by a group that has its own threads and can start more.

    Without it the threads are shared with other queues, so nothing is claimed ahead and an override
    can only lower the budget.
    """

    def __init__(
        self,
        broker: "Broker",
        queue: str,
        timeout: float = 1.0,
        add_threads: Callable[[int], int] | None = None,
    ) -> None:
        self.broker = broker
        self.queue = queue
        self.declared = broker.registry.declared(queue)
        self.budget = self.declared.budget
        self.ready: SimpleQueue[Claim | None] = SimpleQueue()
        self.own_threads = 0
        self._timeout = timeout
        self._add_threads = add_threads
        self._budget_lock = threading.Lock()
        self._dispatcher = Dispatcher(self)
        self.identity = self._dispatcher.membership.identity
        self._keeper = Keeper(self, broker.database, broker.timings, broker.tick_job)
        self._unregister: list[Callable[[], None]] = []

    def start(self) -> None:
        self.broker.consumers.append(self)
        self._unregister = [add_health_check(self.problem), watch_queues(self._readings)]
        self._dispatcher.start(on_entry=self._entered, on_exit=self._closed)

    def __next__(self) -> Claim | None:
        try:
            claim = self.ready.get(timeout=self._timeout)
        except Empty:
            return None
        return claim if claim is not None and self.open(claim) else None

    def open(self, claim: Claim) -> bool:
        try:
            claim.open()
        except Exception as error:
            # Only the type: a decoder's error quotes the message.
            reason = f"missing {error}" if isinstance(error, KeyError) else type(error).__name__
            logger.error("%s is dead: its message cannot be decoded (%s).", claim, reason)
            failure = Failure("DecodeError", encoding.cut(f"The message cannot be decoded ({reason}).", 200))
            self._dispatcher.settle(claim, Outcome(claim.row[0], claim.number, "dead", failure=failure))
            return False
        return True

    def ack(self, message: dramatiq.MessageProxy) -> None:
        assert isinstance(message, Claim)
        # Dramatiq's worker replaces its consumer when it is paused, and acks with the new one.
        message.consumer._dispatcher.settle(message, message.outcome())

    def nack(self, message: dramatiq.MessageProxy) -> None:
        message.fail()
        self.ack(message)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for claim in messages:
            assert isinstance(claim, Claim)
            claim.consumer._dispatcher.hand_back(claim)

    def drain(self) -> None:
        """Stop claiming and hand back what has not started. It leaves once the rest have been settled."""
        self._dispatcher.stopping = True
        self.wake()

    def close(self) -> None:
        self.drain()
        self.flush(timeout=5)

    def flush(self, timeout: float) -> bool:
        """Wait until every outcome so far is stored."""
        return self._dispatcher.flush(timeout)

    def abandon(self, outcomes: Iterable[Outcome]) -> None:
        """For a process that is about to end with jobs still running."""
        with self.broker.database.connect() as connection:
            workers.leave_running(connection, self.identity, outcomes)

    def wake(self, look_back: bool = False) -> None:
        self._dispatcher.wake(look_back)

    @property
    def session(self) -> int | None:
        return self._dispatcher.membership.session

    @property
    def stopping(self) -> bool:
        return self._dispatcher.stopping

    @property
    def closed(self) -> bool:
        return self._dispatcher.finished.is_set()

    def running(self) -> list[Claim]:
        return [
            claim for claim in list(self._dispatcher.held.values()) if claim.started and not claim.settled
        ]

    def stuck(self) -> list[Claim]:
        """Jobs that have been interrupted for their time limit, and run on."""
        limit = self.broker.timings.stuck.total_seconds()
        return [claim for claim in self.running() if claim.overdue() > limit]

    def obey(self, budget: int | None, cancelled: Iterable[str]) -> None:
        """Apply an operator's budget override, or its absence, and cancel running jobs."""
        budget = budget or self.declared.budget
        with self._budget_lock:
            if self._add_threads is not None and budget > self.own_threads:
                self.own_threads += self._add_threads(budget - self.own_threads)
            budget = min(budget, self.own_threads if self._add_threads else self.declared.budget)
            if budget != self.budget:
                logger.info("The budget of %s is now %d.", self.queue, budget)
                self.budget = budget
                self.wake()
        if ids := set(cancelled):
            for claim in list(self._dispatcher.held.values()):
                if claim.row[0] in ids:
                    claim.interrupt(Job.cancel)

    def publish(self, connection: Connection) -> None:
        """Make this group's settings and schedules the queue's."""
        publish_registry(self.broker, connection, only=self.queue)
        publish_schedules(self.broker, connection, self.queue)

    def problem(self) -> str | None:
        """Why this group is not claiming, if it is not."""
        quiet = perf_counter() - self._dispatcher.last_trip
        if self.stopping:
            return f"{self.queue} is stopping"
        if quiet > self.broker.timings.unhealthy.total_seconds():
            return f"{self.queue} has not been able to claim for {quiet:.0f} s"
        if len(self.stuck()) >= self.budget:
            return f"every thread of {self.queue} is stuck"
        return None

    def _readings(self) -> list[QueueReading]:
        depth, oldest_age = self._keeper.depth.latest
        return [QueueReading(self.queue, self.budget, depth, oldest_age, len(self.stuck()))]

    def _entered(self) -> None:
        self._keeper.start()
        if self._add_threads:  # Dramatiq's worker announces its own consumer threads.
            self.broker.emit_after("consumer_thread_boot", threading.current_thread())

    def _closed(self) -> None:
        if self._add_threads:
            self.broker.emit_before("consumer_thread_shutdown", threading.current_thread())
        self._keeper.stop()
        self.broker.consumers.remove(self)
        for unregister in self._unregister:
            unregister()
