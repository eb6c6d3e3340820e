"""One queue's threads, which serve nothing else."""

import threading
from queue import SimpleQueue

from mainline_jobs.execution.claim import Claim
from mainline_jobs.worker.app import App
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")


class Threads:
    def __init__(self, app: App, queue: str, ready: SimpleQueue[Claim | None]) -> None:
        self._app = app
        self._queue = queue
        self._ready = ready
        self._threads: list[threading.Thread] = []

    def __len__(self) -> int:
        return len(self._threads)

    def grow_to(self, count: int) -> None:
        """Or as far as the system allows."""
        while len(self) < count:
            thread = threading.Thread(target=self._work, name=f"{self._queue}-{len(self) + 1}", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                logger.error("%s has only %d threads: %s", self._queue, len(self), error)
                return
            self._threads.append(thread)

    def end(self) -> None:
        for _ in self._threads:
            self._ready.put(None)

    @property
    def ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        hooks, executor = self._app.hooks, self._app.executor
        hooks.call("after_worker_thread_boot", threading.current_thread())
        while (claim := self._ready.get()) is not None:
            claim.settle(executor.run(claim))
            if claim.failed or claim.rerun:
                claim.clear_exception()  # Its traceback refers to the claim, and holds the job's frames.
            del claim  # It may be large, and the next may be long in coming.
        hooks.call("before_worker_thread_shutdown", threading.current_thread())
