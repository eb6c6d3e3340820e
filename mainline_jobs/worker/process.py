"""A worker's groups, from boot to drain."""

import logging
import time
from collections.abc import Callable, Iterable

from mainline_jobs.errors import MainlineError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.worker.app import App
from mainline_jobs.worker.group import Group
from mainline_jobs.worker.slots import check_connections
from mainline_middleware import Job, safe_logger

logger = safe_logger("mainline_jobs.worker")

GRACE = 25.0
# How long interrupted jobs get to unwind, and their outcomes to be stored.
_UNWIND = 1.5
_UNREACHABLE = "%s cannot reach the database. Its unfinished jobs will be rescued."


class Worker:
    """One independent group for each of `queues`, or for every queue."""

    def __init__(self, app: App, queues: Iterable[str] = ()) -> None:
        self.app = app
        self.groups = [Group(app, name) for name in dict.fromkeys(list(queues) or app.registry.queues)]
        # What middleware reads from Dramatiq's own worker.
        self.broker = app.hooks.broker
        self.consumers = {group.queue: group for group in self.groups}
        self.worker_threads = sum(group.declared.budget for group in self.groups)
        self._overdue: list[Claim] = []

    def start(self, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        self.app.boot(metrics_port, metrics_host)
        check_connections(self.app.database, len(self.groups))
        self.broker.emit_after("process_boot")
        self.broker.emit_before("worker_boot", self)
        for group in self.groups:
            group.start()
        self.broker.emit_after("worker_boot", self)
        budgets = ", ".join(f"{group.queue} (budget {group.declared.budget})" for group in self.groups)
        logger.info("Working on %s. Metrics at http://%s/metrics", budgets, self.app.metrics_address)

    def must_be_replaced(self) -> bool:
        """Whether only a new process can free this one's stuck threads, and the time for it has come.

        A group with a stuck thread stops claiming, and its healthy jobs get to finish. The other groups
        work on meanwhile.
        """
        ready = False
        # Only on a second look: after a freeze or a held GIL, a job has had no chance to be interrupted.
        seen, self._overdue = self._overdue, [claim for g in self.groups for claim in g.stuck()]
        for group in self.groups:
            stuck = [claim for claim in group.stuck() if claim in seen]
            if stuck and not group.stopping:
                logger.error(
                    "Stuck past the time limit, in code that cannot be interrupted: %s. "
                    "%s lets its other jobs finish, then this worker replaces itself.",
                    ", ".join(map(str, stuck)),
                    group.queue,
                )
                group.drain()
            ready |= group.stopping and len(group.running()) == len(stuck)
        return ready

    def stop(self, grace: float = GRACE, hurry: Callable[[], bool] = lambda: False) -> bool:
        """Drain for up to `grace` seconds, then interrupt. Returns whether every job has ended.

        If not, the process must exit: the rest go back to their queues once it has.
        """
        for group in self.groups:
            group.drain()
        self.broker.emit_before("worker_shutdown", self)

        def settled() -> bool:
            return all(g.closed or (g.stuck() and len(g.stuck()) == len(g.running())) for g in self.groups)

        wait_until(lambda: settled() or hurry(), grace)
        for group in self.groups:
            for claim in group.running():
                if not claim.overdue():
                    logger.warning("Interrupting %s, which goes back to its queue.", claim)
                    claim.interrupt(Job.shut_down)
        wait_until(settled, _UNWIND)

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
        self.broker.emit_after("worker_shutdown", self)
        return not unfinished

    def abandon_all(self, stuck: Claim) -> None:
        """For a process that must end without a drain, because `stuck` keeps all else from running."""
        logger.error("Stuck past the time limit, and holding the gevent hub: %s.", stuck)
        for group in self.groups:
            self._abandon(group, [stuck] if stuck.queue == group.queue else [])

    def _abandon(self, group: Group, overdue: list[Claim]) -> None:
        if running := ", ".join(map(str, group.running())):
            logger.warning(
                "Still running, so left for the next worker to rescue once this has gone: %s.", running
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
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
