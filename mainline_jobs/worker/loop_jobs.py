"""One queue's async jobs that hold no thread. Each runs in a fiber, on the process's event loop."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial

from mainline_jobs.execution.claim import Claim
from mainline_middleware import Job
from mainline_middleware.fibers import Fiber, Fibers
from mainline_middleware.loop import running_for, shared_loop
from mainline_middleware.thread_pool import ThreadPool

# A queue starts this many jobs in one turn of the loop, which is about a millisecond's work. The limit keeps
# a burst in one queue from holding up the jobs of another.
_STARTS_PER_TURN = 16


class LoopJobs:
    """Starts claims on the event loop. Creating one raises RuntimeError if the loop cannot be started.

    Each claim already has a place in the budget. `run` runs and settles it, and `give_back` then frees the
    place.
    """

    def __init__(
        self, run: Callable[[Claim], None], give_back: Callable[[], None], threads: ThreadPool
    ) -> None:
        self._run = run
        self._give_back = give_back
        self._threads = threads
        self._loop = shared_loop()
        self._context = Context()  # The loop's callbacks must not see any job's context variables.
        self._fibers: Fibers | None = None
        self._unstarted: deque[tuple[Claim, Context]] = deque()
        self._scheduled = False
        self._answered = self._is_running = True

    def add(self, claim: Claim) -> None:
        """Start the job on the loop, with a copy of the calling thread's context variables."""
        claim.on_loop = True
        self._unstarted.append((claim, copy_context()))
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon_threadsafe(self._start_some, context=self._context)

    def hand_back_unstarted(self) -> None:
        with suppress(IndexError):
            while True:
                self._unstarted.popleft()[0].hand_back()
                self._give_back()

    def review(self) -> None:
        """Check whether the loop is making progress, by seeing whether it has run our last callback.

        A loop that is blocked by a job within its time limit also counts, so that the jobs which wait behind
        that one are not taken for frozen.
        """
        job = running_for(self._loop)
        self._is_running = self._answered or (isinstance(job, Job) and job.in_own_code and not job.overdue())
        if self._answered:
            self._answered = False
            self._loop.call_soon_threadsafe(self._answer, context=self._context)

    def is_in_line(self, claim: Claim) -> bool:
        """Whether the job is only waiting for its turn on a loop that is making progress."""
        return self._is_running and claim.on_loop and not ((fiber := claim.fiber) and fiber.in_thread)

    def _answer(self) -> None:
        self._answered = True

    def _start_some(self) -> None:
        self._fibers = self._fibers or Fibers(self._threads)
        try:
            for _ in range(_STARTS_PER_TURN):
                claim, context = self._unstarted.popleft()
                claim.fiber = Fiber(self._fibers, claim, context)
                claim.fiber.start(partial(self._run_in_fiber, claim))
        except IndexError:
            pass
        finally:
            self._scheduled = False  # Clear this first, so that a claim which is added now is not missed.
            if self._unstarted:
                self._scheduled = True
                self._loop.call_soon(self._start_some, context=self._context)

    def _run_in_fiber(self, claim: Claim) -> None:
        try:
            self._run(claim)
        finally:
            claim.fiber = None
            self._give_back()
