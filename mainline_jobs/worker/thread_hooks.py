"""A queue's pool of threads. Each calls Dramatiq's boot hooks as it starts and shutdown hooks as it ends."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from time import perf_counter

from mainline_jobs.hooks import THREAD_BOOT, owner_of
from mainline_jobs.worker.app import App
from mainline_middleware import Chain, safe_logger
from mainline_middleware.thread_pool import ThreadPool

logger = safe_logger("mainline_jobs.worker")

_SHUTDOWN = "before_worker_thread_shutdown"


class HookedThreads(ThreadPool):
    """`before_boot` and `after_boot` are called in each new thread, around the app's own boot hooks."""

    def __init__(
        self, app: App, queue: str, before_boot: Callable[[], None], after_boot: Callable[[], None]
    ) -> None:
        super().__init__(queue, most=0)
        self._hooks = app.hooks
        self._context_setters = app.thread_needs.context_setters
        self._before_boot = before_boot
        self._after_boot = after_boot
        self.booting: dict[threading.Thread, float] = {}  # Each with the time at which it began.

    def with_boot_hooks(self) -> list[object]:
        """The app's middleware that has a boot hook."""
        return [one for one in map(owner_of, self._hooks.named(THREAD_BOOT)) if not isinstance(one, Chain)]

    def on_start(self) -> None:
        if not self.with_boot_hooks():
            return self._call_hooks(THREAD_BOOT)
        self.booting[threading.current_thread()] = perf_counter()
        self._before_boot()
        self._call_hooks(THREAD_BOOT)
        del self.booting[threading.current_thread()]
        self._after_boot()

    def on_end(self) -> None:
        self._call_hooks(_SHUTDOWN)

    def may_end(self) -> bool:
        """Whether idle threads may end. If a boot hook has no shutdown hook, each new thread would leak."""
        cleaners = [owner_of(hook) for hook in self._hooks.named(_SHUTDOWN)]
        return all(one in cleaners for one in self.with_boot_hooks())

    def _call_hooks(self, name: str) -> None:
        for hook in self._hooks.named(name):
            variables = len(copy_context())  # Count them, to see whether the hook sets one.
            try:
                hook(self._hooks.broker, threading.current_thread())
            except BaseException:
                with suppress(BaseException):
                    logger.critical("Unexpected failure in %r.", hook, exc_info=True)
            has_set_one = name == THREAD_BOOT and len(copy_context()) > variables
            if has_set_one and owner_of(hook) not in self._context_setters:
                self._context_setters.append(owner_of(hook))
