"""A worker's groups, from boot to drain."""

import logging
import time
from collections.abc import Callable, Iterable

from mainline_jobs.broker import Broker
from mainline_jobs.broker.claim import Claim
from mainline_jobs.broker.consumer import Consumer
from mainline_jobs.errors import MainlineError
from mainline_jobs.worker.group import Group, timed_out
from mainline_middleware import Job

logger = logging.getLogger("mainline_jobs.worker")

GRACE = 25.0
# How long interrupted jobs get to unwind, and their outcomes to be stored.
_UNWIND = 1.5
_UNREACHABLE = "%s cannot reach the database. Its unfinished jobs will be rescued."


class Worker:
    """One independent group for each of `queues`, or for every queue."""

    def __init__(self, broker: Broker, queues: Iterable[str] = ()) -> None:
        self.broker = broker
        self.groups = [Group(broker, name) for name in dict.fromkeys(list(queues) or broker.registry.queues)]
        # What middleware reads from Dramatiq's own worker.
        self.consumers = {group.consumer.queue: group.consumer for group in self.groups}
        self.worker_threads = sum(consumer.budget for consumer in self.consumers.values())
        self._overdue: list[Claim] = []

    def start(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        broker = self.broker
        broker.boot(metrics_port, metrics_host)
        broker.emit_after("process_boot")
        broker.emit_before("worker_boot", self)
        for consumer in self.consumers.values():
            consumer.start()
        broker.emit_after("worker_boot", self)
        budgets = ", ".join(f"{name} (budget {c.declared.budget})" for name, c in self.consumers.items())
        logger.info("Working on %s. Metrics at http://%s/metrics", budgets, broker.metrics_address)

    def must_be_replaced(self) -> bool:
        """Whether only a new process can free this one's stuck threads, and the time for it has come.

        A group with a stuck thread stops claiming, and its healthy jobs get to finish. The other groups
        work on meanwhile.
        """
        ready = False
        # Only on a second look: after a freeze or a held GIL, a job has had no chance to be interrupted.
        seen, self._overdue = self._overdue, [claim for c in self.consumers.values() for claim in c.stuck()]
        for consumer in self.consumers.values():
            stuck = [claim for claim in consumer.stuck() if claim in seen]
            if stuck and not consumer.stopping:
                logger.error(
                    "Stuck past the time limit, in code that cannot be interrupted: %s. "
                    "%s lets its other jobs finish, then this worker replaces itself.",
                    ", ".join(map(str, stuck)),
                    consumer.queue,
                )
                consumer.drain()
            ready |= consumer.stopping and len(consumer.running()) == len(stuck)
        return ready

    def stop(self, grace: float = GRACE, hurry: Callable[[], bool] = lambda: False) -> bool:
        """Drain for up to `grace` seconds, then interrupt. Returns whether every job has ended.

        If not, the process must exit: the rest go back to their queues once it has.
        """
        consumers = self.consumers.values()
        self.broker.emit_before("worker_shutdown", self)

        def settled() -> bool:
            return all(c.closed or (c.stuck() and len(c.stuck()) == len(c.running())) for c in consumers)

        wait_until(lambda: settled() or hurry(), grace)
        for consumer in consumers:
            for claim in consumer.running():
                if not claim.overdue():
                    logger.warning("Interrupting %s, which goes back to its queue.", claim)
                    claim.interrupt(Job.shut_down)
        wait_until(settled, _UNWIND)

        unfinished = [consumer for consumer in consumers if not consumer.closed]
        deadline = time.monotonic() + _UNWIND
        for consumer in unfinished:
            if consumer.flush(deadline - time.monotonic()):
                self._abandon(consumer, [c for c in consumer.running() if c.overdue()])
            else:
                logger.error(_UNREACHABLE, consumer.queue)

        ending = [group for group in self.groups if group.consumer.closed]
        for group in ending:
            group.end_threads()
        wait_until(
            lambda: not any(thread.is_alive() for group in ending for thread in group.threads), _UNWIND
        )
        self.broker.emit_after("worker_shutdown", self)
        return not unfinished

    def abandon_all(self, stuck: Claim) -> None:
        """For a process that must end without a drain, because `stuck` keeps all else from running."""
        logger.error("Stuck past the time limit, and holding the gevent hub: %s.", stuck)
        for consumer in self.consumers.values():
            self._abandon(consumer, [stuck] if stuck.consumer is consumer else [])

    def _abandon(self, consumer: Consumer, overdue: list[Claim]) -> None:
        if running := ", ".join(map(str, consumer.running())):
            logger.warning(
                "Still running, so left for the next worker to rescue once this has gone: %s.", running
            )
        try:
            consumer.abandon([timed_out(self.broker, claim) for claim in overdue])
        except MainlineError:
            logger.error(_UNREACHABLE, consumer.queue)


def log_to_stderr() -> None:
    """Call this after importing the app, so that its own logging set-up wins."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")


def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
