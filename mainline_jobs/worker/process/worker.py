"""A worker's groups, from boot to drain.

This takes the place of `dramatiq.Worker`, which is one to a process and shares its threads among queues.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable

from mainline_jobs.errors import MainlineError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.worker.app import App
from mainline_jobs.worker.group import Group
from mainline_jobs.worker.process.connection_check import check_connections
from mainline_jobs.worker.process.shard_check import check_for_copied_jobs
from mainline_jobs.worker.readiness import require_first_answers
from mainline_jobs.worker.services import Services
from mainline_middleware import Job, safe_logger

logger = safe_logger("mainline_jobs.worker")

# How long interrupted jobs get to unwind, and their outcomes to be stored.
_UNWIND = 1.5
# The log names this many interrupted jobs. Naming thousands would use up the time that they have to unwind.
_NAMED = 100
_UNREACHABLE = "%s cannot reach the database. Its unfinished jobs will be rescued."


class Worker:
    """One group for each of `queues`, or for every queue.

    `processes` is how many the database must have connections for: this one, and any that start after it.
    """

    def __init__(self, app: App, queues: Iterable[str] = (), *, processes: int = 1) -> None:
        self.app = app
        self._processes = processes
        self._remove_check: Callable[[], None] = lambda: None
        services = Services(app)
        self.groups = [
            Group(app, services, name) for name in dict.fromkeys(list(queues) or app.registry.queues)
        ]
        # Middleware expects these attributes of Dramatiq's own worker.
        self.broker = app.hooks.broker
        self.consumers = {group.queue: group for group in self.groups}
        self.worker_threads = sum(group.declared.budget for group in self.groups)

    def start(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        self.boot(metrics_port, metrics_host)
        self.open()

    def boot(self, metrics_port: int | None, metrics_host: str) -> None:
        """Do everything that may fail or take long, while any predecessor is still working."""
        # Add the check first, since `boot` starts serving /healthz.
        self._remove_check = require_first_answers(self.consumers, lambda: self.groups)
        try:
            self.app.boot(metrics_port, metrics_host)
            check_for_copied_jobs(self.app.shards)
            check_connections(self.app.database, self._processes)
        except BaseException:
            self._remove_check()
            raise
        self.broker.emit_after("process_boot")
        self.broker.emit_before("worker_boot", self)

    def open(self) -> None:
        """Start claiming jobs."""
        for group in self.groups:
            group.start()
        self.broker.emit_after("worker_boot", self)
        budgets = ", ".join(f"{group.queue} (budget {group.declared.budget})" for group in self.groups)
        logger.info(
            "Working on %s as pid %d. Metrics at http://%s/metrics",
            budgets,
            os.getpid(),
            self.app.metrics_address,
        )

    def review(self) -> str | None:
        """Describe any problem that calls for a new process."""
        by_queue = {group.queue: group.review() for group in self.groups}
        if stuck := ", ".join(str(claim) for health in by_queue.values() for claim in health.stuck):
            return f"Stuck past the time limit, in code that cannot be interrupted: {stuck}"
        stalls = (f"{queue} has stalled: {one.stall}" for queue, one in by_queue.items() if one.stall)
        return next(stalls, None)

    @property
    def has_worked(self) -> bool:
        return any(group.threads.have_worked for group in self.groups)

    @property
    def draining(self) -> bool:
        return all(group.stopping for group in self.groups)

    def drain(self, *, for_successor: bool = False) -> None:
        for group in self.groups:
            group.drain(for_successor=for_successor)

    def settled(self) -> bool:
        return all(group.settled() for group in self.groups)

    def stop(self, grace: float = 25.0, hurry: Callable[[], bool] = lambda: False) -> bool:
        """Drain for up to `grace` seconds, then interrupt. Returns whether every job has ended.

        If not, the process must exit: the rest go back to their queues once it has.
        """
        if not self.draining:
            self.drain()
        self.broker.emit_before("worker_shutdown", self)
        wait_until(lambda: self.settled() or hurry(), grace)
        self._interrupt_all()
        wait_until(self.settled, _UNWIND)

        unfinished = [group for group in self.groups if not group.closed]
        deadline = time.monotonic() + _UNWIND
        for group in unfinished:
            if group.flush(deadline - time.monotonic()):
                self._abandon(group, [claim for claim in group.running() if claim.overdue()])
            else:
                logger.error(_UNREACHABLE, group.queue)

        ending = [group for group in self.groups if group.closed]
        for group in ending:
            group.threads.end()
        wait_until(lambda: all(group.threads.ended for group in ending), _UNWIND)
        self._remove_check()
        self.broker.emit_after("worker_shutdown", self)
        return not unfinished

    def abandon_all(self, stuck: Claim) -> None:
        """Leave every job to the rescuer, because `stuck` holds the gevent hub and nothing can drain."""
        logger.error("Stuck past the time limit, and holding the gevent hub: %s.", stuck)
        for group in self.groups:
            self._abandon(group, [stuck] if stuck.queue == group.queue else [])

    def _interrupt_all(self) -> None:
        late: list[Claim] = []
        for claim in [claim for group in self.groups for claim in group.unsettled() if not claim.overdue()]:
            if claim.started:
                late.append(claim)
            else:
                claim.interrupt(Job.shut_down)  # A thread may take it before it is handed back.
        for n, claim in enumerate(late):
            claim.interrupt(Job.shut_down if n < _NAMED else Job.shut_down_quietly)
        for claim in late[:_NAMED]:  # Log only after the interrupts, since a job may hold the log's lock.
            logger.warning("Interrupting %s, which goes back to its queue.", claim)
        if len(late) > _NAMED:
            logger.warning("Interrupting %d more jobs.", len(late) - _NAMED)

    def _abandon(self, group: Group, overdue: list[Claim]) -> None:
        if running := group.running():
            logger.warning(
                "Still running, so left for the next worker to rescue once this has gone: %s%s.",
                ", ".join(map(str, running[:_NAMED])),
                f" and {len(running) - _NAMED} more" if len(running) > _NAMED else "",
            )
        try:
            group.abandon([self.app.executor.timed_out(claim) for claim in overdue])
        except MainlineError:
            logger.error(_UNREACHABLE, group.queue)


def log_to_stderr() -> None:
    """Call this after importing the app, so that its own logging set-up wins."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")


def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    began = time.thread_time()
    while not condition() and (left := deadline - time.monotonic()) > 0:
        # A condition may look at thousands of jobs, and must leave most of the GIL to them.
        time.sleep(min(max(10 * (time.thread_time() - began), 0.01), left))
        began = time.thread_time()
