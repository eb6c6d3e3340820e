"""Real threads and locks, whether or not gevent has patched the standard library."""

import _thread
import sys
from typing import Any


def under_gevent() -> bool:
    # Looked up, not imported: a worker on threads should not pay for gevent.
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def native(name: str) -> Any:
    """The unpatched `_thread.<name>`."""
    if under_gevent():
        return sys.modules["gevent.monkey"].get_original("_thread", name)
    return getattr(_thread, name)
