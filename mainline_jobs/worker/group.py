"""A group: one queue's threads and dispatcher in one process, and the checks on their health."""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from time import perf_counter

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Outcome
from mainline_jobs.store import workers
from mainline_jobs.worker.app import App
from mainline_jobs.worker.claiming.dispatcher import Dispatcher
from mainline_jobs.worker.services import Services
from mainline_jobs.worker.threads import Threads
from mainline_jobs.worker.watchdog import Health, Watchdog
from mainline_middleware import QueueReading, add_health_check, watch_queues


class Group:
    """Claims and runs one queue's jobs, within its budget.

    With `own_threads=False`, the caller takes claims from `ready` and runs them, as Dramatiq's worker does.
    Its threads are shared with other queues, so the group prefetches nothing, and an operator can only lower
    the budget.
    """

    def __init__(self, app: App, services: Services, queue: str, *, own_threads: bool = True) -> None:
        self._app = app
        self._services = services
        self.queue = queue
        self.declared = app.registry.declared(queue)
        self.ready: SimpleQueue[Claim | None] = SimpleQueue()
        self.threads = Threads(app, queue, self.ready, on_change=self._reserve)
        self._own_threads = own_threads
        self._dispatcher = Dispatcher(app, services, queue, self.ready, self.threads if own_threads else None)
        self.identity = self._dispatcher.membership.identity
        self._dispatcher.membership.should_beat = self._should_beat
        self._watchdog = Watchdog(app.timings, self._dispatcher, services, self.threads)
        self.health = Health()
        # Stuck jobs in the processes that this one replaces, which no longer serve metrics.
        self.stuck_before = 0
        self._used_by_predecessors = 0
        self._reserving = threading.Lock()
        self._for_successor = False
        self._unregister: list[Callable[[], None]] = []

    def start(self) -> None:
        self._unregister = [add_health_check(self.problem), watch_queues(self._readings)]
        self._dispatcher.start(on_entry=self._entered, on_exit=self._left)

    def drain(self, *, for_successor: bool = False) -> None:
        """Stop claiming, and hand back unstarted jobs. The group leaves once the rest have ended."""
        self._for_successor = for_successor
        if not self.stopping:
            self._dispatcher.stopping = True
            self._dispatcher.wake()

    def leave_to_predecessors(self, threads: int) -> None:
        """Leave this much of the budget to the jobs that still run in the process that this one replaces."""
        self._used_by_predecessors = threads
        self._reserve()

    def review(self) -> Health:
        """Check the group's health, and pass the result on to its heartbeat and its dispatcher."""
        self.threads.review(stopping=self.stopping)
        self.health = health = self._watchdog.check()
        self._dispatcher.membership.stall = None if health.active else health.stall
        self._dispatcher.membership.stuck = len(health.stuck)
        self._reserve()
        return self.health

    def settled(self) -> bool:
        """Whether a draining group has nothing left that waiting could finish."""
        health = self.review()
        if self.closed or health.active or health.frozen:
            return self.closed
        lost = len(health.stuck) + len(health.given_up)
        return "dispatcher" in health.halted or 0 < lost == len(self._dispatcher.owned)

    def flush(self, timeout: float) -> bool:
        """Wait until every outcome so far is stored."""
        return self._dispatcher.flush(timeout)

    def abandon(self, outcomes: Iterable[Outcome]) -> None:
        """Leave these outcomes for the rescuer, because the process is about to exit with jobs running."""
        with self._app.database.connect() as connection:
            workers.leave_running(connection, self.identity, outcomes)

    @property
    def stopping(self) -> bool:
        return self._dispatcher.stopping

    @property
    def closed(self) -> bool:
        return self._dispatcher.finished.is_set()

    @property
    def answered(self) -> bool:
        return self._dispatcher.answered

    def unsettled(self) -> list[Claim]:
        """The claims that are running, or may yet start."""
        return [claim for claim in list(self._dispatcher.owned.values()) if not claim.settled]

    def running(self) -> list[Claim]:
        return self._dispatcher.running()

    def problem(self) -> str | None:
        """Why this group is not making progress, if it is not."""
        health = self.review()
        quiet = perf_counter() - self._dispatcher.last_answer
        if self.stopping and not self._for_successor:
            return f"{self.queue} is stopping"
        if health.stall:
            return f"{self.queue} has stalled: {health.stall}"
        if quiet > self._app.timings.unhealthy.total_seconds():
            return f"{self.queue} has not been able to claim for {quiet:.0f} s"
        if health.unbooted:
            return f"every thread of {self.queue} is still in after_worker_thread_boot"
        if self.threads.cannot_start:
            return f"{self.queue} cannot start any thread"
        if len(health.stuck) >= max(self._dispatcher.budget, 1):
            return f"every thread of {self.queue} is stuck"
        return None

    def _should_beat(self) -> bool:
        """Whether the group should send a heartbeat.

        A stalled group sends none, so that other workers rescue its jobs even without a supervisor. The
        exception is when one of its jobs is running normally, since that job must not run twice.
        """
        health = self.review()
        return not health.stall or any(claim.job and claim.job.in_own_code for claim in health.active)

    def _reserve(self) -> None:
        """Tell the dispatcher how much of the budget to leave, because no thread could start the jobs."""
        dispatcher = self._dispatcher
        with self._reserving:
            unavailable = self._used_by_predecessors + self.threads.unavailable
            reserved = dispatcher.budget if self.health.unstarted else unavailable
            freed, dispatcher.reserved = reserved < dispatcher.reserved, reserved
        if freed:
            dispatcher.wake()

    def _readings(self) -> list[QueueReading]:
        depth, oldest_age = self._services.depth(self.queue)
        stuck = len(self.review().stuck) + self.stuck_before
        return [QueueReading(self.queue, self._dispatcher.budget, depth, oldest_age, stuck)]

    def _entered(self) -> None:
        if self._own_threads:  # Dramatiq's worker announces its own consumer threads.
            self._app.hooks.call("after_consumer_thread_boot", threading.current_thread())

    def _left(self) -> None:
        if self._own_threads:
            self._app.hooks.call("before_consumer_thread_shutdown", threading.current_thread())
        for unregister in self._unregister:
            unregister()
