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
    """Declare a function or coroutine function as an actor, so that it can be sent as a job.

    This is Dramatiq's decorator, with the queue looked up in the registry, so route the kind first. Use it
    bare or with options. A duration is a `timedelta` or a number of milliseconds, so `time_limit=30` is 30
    ms.

    `@dramatiq.actor(queue_name=registry.queue_for(kind))` works too. A `GenericActor` takes `queue_name`, or
    `actor = actor`, in its `Meta`.

    Other Args:
        actor_name (str): The kind. The default is the function's name.
        priority (int): Lower runs first within a queue. The default is 0.
        max_retries (int | None): How many retries follow the first attempt. The default is 24, and `None`
            retries without end.
        min_backoff (timedelta): The first wait before a retry, before jitter. The default is 15 s.
        max_backoff (timedelta): The wait grows exponentially up to this. The default is 7 days.
        retry_when (Callable): `(retries, error) -> bool` decides on each retry, in place of `max_retries`. If
            it raises, the job is dead.
        throws (type | tuple): Errors that make the job dead with no retry.
        time_limit (timedelta): The longest that one attempt may run. The default is 10 minutes.
        max_age (timedelta): A job that is older than this when its turn comes dies of `Expired` without
            running. If an operator retries it, it runs.
        notify_shutdown (bool): Whether the job is interrupted with `Shutdown` as soon as its worker begins to
            stop.
        on_success (Actor | str): An actor that is sent the message's fields and the result.
        on_failure (Actor | str): An actor that is sent the fields and the error after each failed attempt.
        on_retry_exhausted (Actor | str): An actor that is sent the fields and the retry counts after the last
            attempt.
        store_results (bool): Whether to keep the result for `get_result`. The default is `False`.
        result_ttl (timedelta): How long the result is kept. The default is 10 minutes.
        pipe_ignore (bool): In a pipeline, do not pass this actor's result to the next step.
        rate_limit (tuple): `(count, period)`: at most `count` jobs start in any such period, across all
            workers. A job with a `cost` counts as that many.
        tenant_rate_limit (tuple): The same, for each tenant's jobs.
        limit (str): The name of a limit from `Registry.add_limit`, which several kinds can share.
        secret (list[str]): Parameters, or keys inside arguments, whose values are masked in pages, commands,
            logs and traces. Names such as `password` and `token` are masked anyway.
        batch (tuple): `(size, wait)`: join the lists of many sends into one job, which is ready when it has
            `size` items (2 to 10,000) or its oldest item has waited for `wait`. The function takes one list,
            and cannot have a schedule. Its `max_age` counts from the batch's last send, and must be longer
            than `wait`. Its sends can set `tenant`, `queue`, `priority`, `concurrency_key` and `cost`, and no
            other built-in option. They cannot have a pipeline after them, or come from a stored schedule, a
            `step.call` or a group's callback. A send of more than `size` items is refused.
        cron (str): Run on a schedule of minute, hour, day, month and weekday. A fixed hour and minute ticks
            once on both daylight-saving days: straight after the gap if it is skipped, and the first time
            round if it comes twice. With `*` in the hour or minute, it ticks whenever the clock matches.
        timezone (str): The IANA timezone of `cron`. The default is UTC.
        every (timedelta): Run on each multiple of this since 1970 UTC. It is at least 0.1 s.
        catch_up (str): Which missed ticks run after a pause, or a time with no worker: `"latest"` (the
            default), `"all"` or `"none"`. Unless it is `"all"`, a tick is skipped with a warning while the
            previous one has not started. A tick's job is never dropped once it has started, or if a merged
            send, a child or a signal depends on it.
        overlap (bool): With `False`, a tick is skipped while the last one is running or waiting to retry, so
            set `max_backoff` near the period. With `catch_up="all"`, such ticks wait and run in order. The
            default is `True`.
        broker (Broker): The default is Dramatiq's global broker.
        actor_class (type): A subclass of `Actor` to create.

    Raises:
        ConfigurationError: No broker is set.
        RoutingError: The kind has no route, or `queue_name` contradicts its route.
        OptionError: An option is unknown or has an unusable value.
    """

    def declare(fn: Callable[..., Any]) -> Any:
        kind = options.get("actor_name") or fn.__name__
        # dramatiq.get_broker() would create a default broker for a server on localhost.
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
