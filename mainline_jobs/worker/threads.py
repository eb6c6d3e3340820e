"""One queue's threads, which serve nothing else."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter

from mainline_jobs.execution.claim import Claim
from mainline_jobs.model import Failure, Outcome
from mainline_jobs.worker.app import App
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

_BOOT = "after_worker_thread_boot"


class Threads:
    """`on_change` is called when a thread enters or leaves the middleware's boot hooks."""

    def __init__(
        self, app: App, queue: str, ready: SimpleQueue[Claim | None], on_change: Callable[[], None]
    ) -> None:
        self._app = app
        self._queue = queue
        self._ready = ready
        self._on_change = on_change
        self._threads: list[threading.Thread] = []
        self.booting: set[threading.Thread] = set()
        self.have_worked = False

    def __len__(self) -> int:
        return len(self._threads)

    def grow_to(self, count: int) -> None:
        """Or as far as the system allows."""
        while len(self) < count:
            thread = threading.Thread(target=self._live, name=f"{self._queue}-{len(self) + 1}", daemon=True)
            if self._app.hooks.named(_BOOT):
                self.booting.add(thread)
            try:
                thread.start()
            except RuntimeError as error:
                self.booting.discard(thread)
                logger.error("%s has only %d threads: %s", self._queue, len(self), error)
                return
            self._threads.append(thread)
            self._on_change()

    def end(self) -> None:
        for _ in self._threads:
            self._ready.put(None)

    @property
    def ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _live(self) -> None:
        self._announce(_BOOT)
        self.booting.discard(threading.current_thread())
        self._on_change()
        while True:
            # Only an exception that other code has thrown into this thread, between jobs, gets this far.
            with suppress(BaseException):
                self._work()
                break
        self._announce("before_worker_thread_shutdown")

    def _work(self) -> None:
        executor = self._app.executor
        while (claim := self._ready.get()) is not None:
            self.have_worked = True
            try:
                claim.settle(executor.run(claim))
                if claim.failed or claim.rerun:
                    claim.clear_exception()  # Its traceback refers to the claim, and holds the job's frames.
            except BaseException as error:
                _count_as_crash(claim, error)
            del claim  # It may be large, and the next may be long in coming.

    def _announce(self, hook: str) -> None:
        try:
            self._app.hooks.call(hook, threading.current_thread())
        except BaseException:
            with suppress(BaseException):
                logger.critical("Unexpected failure in %s.", hook, exc_info=True)


def _count_as_crash(claim: Claim, error: BaseException) -> None:
    """Its ending is unknown, as if its process had died: it runs again, and is dead if that goes on."""
    if not claim.settled:
        failure = Failure("WorkerCrashed", f"The worker raised {type(error).__name__} while ending it.")
        ended = perf_counter()
        claim.settle(
            Outcome(claim.row.id, claim.number, "crashed", claim.started or ended, ended, failure=failure)
        )
    logger.critical("Unexpected failure while ending %s.", claim, exc_info=error)
