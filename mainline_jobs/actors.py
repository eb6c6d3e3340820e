"""`@actor`: Dramatiq's decorator, with the queue looked up in the registry."""

from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import dramatiq
import dramatiq.broker

from mainline_jobs.broker.awaiting import Actor
from mainline_jobs.django_advice import advice
from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError
from mainline_jobs.options import no_actor_option
from mainline_jobs.routing import module_of, registry

P = ParamSpec("P")
R = TypeVar("R")

_DECORATOR_OPTIONS = {"actor_class", "actor_name", "broker", "priority", "queue_name"}


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Awaitable[R]], /) -> Actor[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Actor[P, R]: ...


@overload
def actor(fn: Callable[P, Awaitable[R]], /, **options: Any) -> Actor[P, R]: ...
@overload
def actor(fn: Callable[P, R], /, **options: Any) -> Actor[P, R]: ...
@overload
def actor(**options: Any) -> _Decorator: ...
def actor(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare an actor whose kind is the function's name, or `actor_name`. The kind must be routed first."""

    def declare(fn: Callable[..., Any]) -> Any:
        kind = options.get("actor_name") or fn.__name__
        # Not get_broker, which would make a default one for a server on localhost.
        broker = options.get("broker") or dramatiq.broker.global_broker
        if broker is None:
            raise ConfigurationError(
                f"actor {kind!r} has no broker. Call dramatiq.set_broker(Broker()) first.{advice()}"
            )
        known = broker.actor_options | _DECORATOR_OPTIONS
        for name in options.keys() - known:
            raise OptionError(f"actor {kind!r}: {no_actor_option(name, known)}")
        its_registry = getattr(broker, "registry", registry)
        its_registry.locate(kind, module_of(fn))
        queue = its_registry.queue_for(kind)
        if options.get("queue_name", queue) != queue:
            raise RoutingError(
                f"actor {kind!r} says queue {options['queue_name']!r}, but is routed to {queue!r}. "
                "Remove queue_name."
            )
        return dramatiq.actor(fn, **{"actor_class": Actor, **options, "broker": broker, "queue_name": queue})

    return declare if fn is None else declare(fn)
