"""Running one queue's claims within its budget, on threads that serve nothing else.

The budget is a number of places. A thread takes one, runs claims until none is ready, and gives it back. So
no more jobs run at once than the budget, however many are prefetched. Threads are woken one at a time, each
by the one before, so that a batch of short jobs wakes only as many as can help.

A thread passes an async job that needs no thread to the event loop, with its place, and takes another.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from mainline_jobs.execution.claim import Claim, hand_back_all
from mainline_jobs.model import Failure, Outcome
from mainline_jobs.worker.app import App
from mainline_jobs.worker.loop_jobs import LoopJobs
from mainline_jobs.worker.thread_hooks import HookedThreads
from mainline_middleware import safe_logger
from mainline_middleware.native import under_gevent

logger = safe_logger("mainline_jobs.worker")

# A claim waits this many seconds for a thread's boot hooks. Then it goes back, for any worker to take.
_SLOW_BOOT = 1.0


class Threads:
    """Runs the claims in `ready`. `on_change` is called when `unavailable` may have changed."""

    def __init__(
        self, app: App, queue: str, ready: SimpleQueue[Claim | None], on_change: Callable[[], None]
    ) -> None:
        self._app = app
        self._ready = ready
        self._on_change = on_change
        self._pool = HookedThreads(app, queue, self._wake_next, self._booted)
        self.booting = self._pool.booting
        self._loop: LoopJobs | None = None  # Created for the first job that needs no thread.
        self._lock = threading.Lock()
        self._budget = 0
        self._taken = 0  # How many of the budget's places are in use.
        self._waking = False  # Whether a thread has been woken, and has yet to wake the next.
        self._awaiting_first_boot = False  # The app has boot hooks, and no thread has got through them yet.
        self._slow_boots = 0
        self._refused = 0  # Places for which the system has refused a thread.
        self.have_worked = False

    def __len__(self) -> int:
        return len(self._pool)

    @property
    def unavailable(self) -> int:
        """How many of the budget's places cannot start a job, for lack of a working thread."""
        return self._budget if self._awaiting_first_boot else self._slow_boots + self._refused

    @property
    def cannot_start(self) -> bool:
        return self._refused >= self._budget > 0

    def resize(self, budget: int) -> None:
        """Set the budget, which running jobs may exceed until they end. Also retry any refused thread."""
        if budget == self._budget and not self._refused:
            return
        self._awaiting_first_boot |= not self._budget and bool(self._pool.with_boot_hooks())
        self._budget = budget
        # Never lower the pool's size: jobs that started under a higher budget may still need threads.
        self._pool.most = max(self._pool.most, budget)
        self._refused = 0
        # One thread boots ahead of any job, so that a worker whose hooks hang claims nothing.
        if self._awaiting_first_boot and not self._pool and self._take_place():
            self._send_thread()
        self._on_change()
        self.wake()

    def wake(self) -> None:
        """Start the claims that are ready, as far as the budget allows."""
        # These usual cases skip the lock, which is slow under gevent. A waking thread calls this again.
        if self._waking or self._ready.empty():
            return
        with self._lock:
            # A thread that is booting is about to take one of the claims.
            coming = 0 if self._pool.has_idle_thread else max(len(self.booting) - self._slow_boots, 0)
            if self._waking or self._taken >= self._budget or self._ready.qsize() <= coming:
                return
            self._taken += 1
            self._waking = True
        self._send_thread()

    def review(self, *, stopping: bool) -> None:
        """Hand back claims that wait for a slow boot hook, and check the loop. Call it every second."""
        if self._loop is not None and self._taken:
            self._loop.review()
            if stopping:
                self._loop.hand_back_unstarted()
        if self.booting or self._slow_boots:
            before = self._slow_boots
            self._count_slow_boots()
            if self._slow_boots > before:
                hand_back_all(self._ready)
        # `wake` may have expected a booting thread to take a claim, when that thread was in fact started for
        # an async job's blocking call. So wake again.
        self.wake()

    def is_in_line(self, claim: Claim) -> bool:
        """Whether an async job is outside its own code only because other jobs have the event loop."""
        return self._loop is not None and self._loop.is_in_line(claim)

    def end(self) -> None:
        self._pool.close()

    @property
    def ended(self) -> bool:
        return not self._pool

    def _take_place(self) -> bool:
        with self._lock:
            free = self._taken < self._budget
            self._taken += free
        return free

    def _give_back_place(self) -> None:
        with self._lock:
            self._taken -= 1
        self.wake()  # A claim may have come since the caller last looked.

    def _send_thread(self) -> None:
        """Start a thread on a place that the caller has already taken."""
        try:
            self._pool.run(self._work)
        except RuntimeError as error:
            logger.error("%s has only %d threads: %s", self._pool.name, len(self), error)
            with self._lock:
                self._taken -= 1
                self._waking = False
                self._refused = self._budget - len(self)
            self._on_change()
            hand_back_all(self._ready)

    def _wake_next(self) -> None:
        self._waking = False
        self.wake()

    def _work(self) -> None:
        take, run, async_kinds = self._ready.get_nowait, self._run, self._app.thread_needs.async_kinds
        has_woken_next = False
        with suppress(Empty):
            while self._taken <= self._budget and (claim := take()):
                if claim.row.kind in async_kinds and self._pass_to_loop(claim):
                    continue
                if not has_woken_next:
                    has_woken_next = self.have_worked = True
                    self._wake_next()
                run(claim)
        if not has_woken_next:
            self._waking = False
        self._give_back_place()

    def _run(self, claim: Claim) -> None:
        try:
            claim.settle(self._app.executor.run(claim))
            if claim.failed or claim.rerun:
                claim.clear_exception()  # Its traceback refers to the claim, and holds the job's frames.
        except BaseException as error:
            _count_as_crash(claim, error)

    def _pass_to_loop(self, claim: Claim) -> bool:
        """Give the job to the event loop if it needs no thread, and return whether that was done.

        The job keeps the caller's place. The caller gets a new one, and must check that it is within the
        budget.
        """
        try:
            # Under gevent the pool's threads are greenlets already.
            if self._app.thread_needs.needs_thread(claim.row.kind) or (not self._loop and under_gevent()):
                return False
            with self._lock:
                self._loop = self._loop or LoopJobs(self._run, self._give_back_place, self._pool)
                self._taken += 1
        except Exception:
            return False  # Run it on a thread, where the same error fails the job in the usual way.
        self.have_worked = True
        self._loop.add(claim)
        return True

    def _booted(self) -> None:
        self._awaiting_first_boot = False
        self._count_slow_boots()

    def _count_slow_boots(self) -> None:
        long_ago = perf_counter() - _SLOW_BOOT
        self._slow_boots = sum(began < long_ago for began in list(self.booting.values()))
        self._on_change()


def _count_as_crash(claim: Claim, error: BaseException) -> None:
    """Handle an error in the worker's own code as a crash: the job runs again, and dies if that recurs."""
    if not claim.settled:
        failure = Failure("WorkerCrashed", f"The worker raised {type(error).__name__} while ending it.")
        ended = perf_counter()
        claim.settle(
            Outcome(claim.row.id, claim.number, "crashed", claim.started or ended, ended, failure=failure)
        )
    logger.critical("Unexpected failure while ending %s.", claim, exc_info=error)
