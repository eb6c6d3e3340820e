"""Real threads and locks, whether or not gevent has patched the standard library."""

import _thread
import sys
import time
from typing import Any


def under_gevent() -> bool:
    # It is looked up and not imported, because a worker on threads should not pay for gevent.
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def native(name: str) -> Any:
    """The unpatched `_thread.<name>`."""
    if under_gevent():
        return sys.modules["gevent.monkey"].get_original("_thread", name)
    return getattr(_thread, name)


def native_sleep(seconds: float) -> None:
    sleep = sys.modules["gevent.monkey"].get_original("time", "sleep") if under_gevent() else time.sleep
    sleep(seconds)


class ThreadLatch:
    """A one-time event, which one real thread opens and another waits for."""

    def __init__(self) -> None:
        self._lock = native("allocate_lock")()
        self._lock.acquire()
        self._open = False

    def open(self) -> None:
        self._open = True
        self._lock.release()

    def wait(self, timeout: float = -1) -> bool:
        return self._open or self._lock.acquire(timeout=timeout)


class GreenletLatch:
    """A one-time event, which the loop's real thread opens and a greenlet waits for.

    Another thread may touch gevent's hub only through an async watcher.
    """

    def __init__(self) -> None:
        from gevent import get_hub
        from gevent.event import Event

        self._event = Event()
        self._watcher = get_hub().loop.async_()
        self._watcher.start(self._opened)

    def open(self) -> None:
        self._watcher.send()

    def _opened(self) -> None:
        self._watcher.close()
        self._event.set()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self._event.wait(timeout))
