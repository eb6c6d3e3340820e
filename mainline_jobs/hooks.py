"""Calling the hooks of Dramatiq middleware, and skipping those that a middleware does not override."""

from collections.abc import Callable

import dramatiq
from dramatiq.middleware import MiddlewareError

from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.broker")

Hook = Callable[..., object]

THREAD_BOOT = "after_worker_thread_boot"


def owner_of(hook: Hook) -> object:
    """The middleware that a hook is a method of."""
    return getattr(hook, "__self__", hook)


class Hooks:
    def __init__(self, broker: dramatiq.Broker) -> None:
        self.broker = broker
        self._middleware: list[dramatiq.Middleware] = []
        self._by_name: dict[str, list[Hook]] = {}

    def named(self, name: str) -> list[Hook]:
        """Return the overridden hooks of this name, in the order in which they run."""
        if self.broker.middleware != self._middleware:  # Apps edit that list in place.
            self._by_name, self._middleware = {}, list(self.broker.middleware)
        hooks = self._by_name.get(name)
        if hooks is None:
            nothing = getattr(dramatiq.Middleware, name, None)
            found = (getattr(middleware, name, None) for middleware in self._middleware)
            hooks = [hook for hook in found if hook and getattr(hook, "__func__", hook) is not nothing]
            self._by_name[name] = hooks = hooks[::-1] if name.startswith("after_") else hooks
        return hooks

    def call(self, name: str, *args: object, **kwargs: object) -> None:
        """Run the hooks. As in Dramatiq, an error is only logged, but for a before hook's MiddlewareError."""
        for hook in self.named(name):
            try:
                hook(self.broker, *args, **kwargs)
            except Exception as error:
                if isinstance(error, MiddlewareError) and name.startswith("before_"):
                    raise
                logger.critical("Unexpected failure in %r.", hook, exc_info=True)
