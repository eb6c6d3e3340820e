"""Queues and routes as the registry stores them, and the checks of their names and settings."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

from mainline_jobs.errors import RoutingError

# The name of a notification channel holds 63 bytes, and a queue's channel is dramatiq.<queue>.enqueue.
MAX_QUEUE_NAME = 46
MAX_KIND_NAME = 200
MAX_KEEP = timedelta(days=50 * 366)  # PostgreSQL 14 cannot parse an interval of 2**31 seconds or more.
CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted")  # The options that name another kind.
_QUEUE_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9._-]*")


@dataclass(frozen=True)
class Queue:
    """A declared queue. `Registry.add_queue` describes the fields. `place` is its file and line."""

    name: str
    budget: int
    fleet_limit: int | None = None
    max_wait: timedelta | None = None
    tenant_limit: int | None = None
    fair: bool = True
    keep: timedelta | None = None
    keep_dead: timedelta | None = None
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class Route:
    """The queue that a kind goes to. `place` is the file and line that routed it."""

    kind: str
    queue: str
    place: str = field(default="", compare=False)
    formerly: tuple[str, ...] = ()  # Its earlier names, oldest first.
    package: str | None = None  # The package that it was routed with.

    @property
    def names(self) -> tuple[str, ...]:
        return self.kind, *self.formerly


def check_queue(queue: Queue) -> None:
    name, place = queue.name, queue.place
    check_queue_name(name, place)
    _check_count(name, "budget", queue.budget, place)
    if queue.fleet_limit is not None:
        _check_count(name, "fleet_limit", queue.fleet_limit, place)
    if queue.tenant_limit is not None:
        _check_count(name, "tenant_limit", queue.tenant_limit, place)
    if not isinstance(queue.fair, bool):
        raise RoutingError(f"queue {name!r} has fair={queue.fair!r} at {place}. Give True or False.")
    if (wait := queue.max_wait) is not None and not (isinstance(wait, timedelta) and wait > timedelta(0)):
        raise RoutingError(
            f"queue {name!r} has max_wait={wait!r} at {place}. "
            "Give a positive timedelta, such as timedelta(seconds=5)."
        )
    _check_retention(name, "keep", queue.keep, place)
    _check_retention(name, "keep_dead", queue.keep_dead, place)


def check_route(route: Route) -> None:
    names = route.names
    for name in names:
        if not is_kind_name(name):
            raise RoutingError(
                f"{name!r} at {route.place} cannot be a kind. "
                f"Give the actor's name: 1 to {MAX_KIND_NAME} printable characters."
            )
        if names.count(name) > 1:
            raise RoutingError(
                f"kind {route.kind!r} at {route.place} has the name {name!r} twice. "
                "In formerly, list each of its other names once."
            )
    check_queue_name(route.queue, route.place)


def is_kind_name(kind: object) -> bool:
    return isinstance(kind, str) and 0 < len(kind) <= MAX_KIND_NAME and kind.isprintable()


def check_names(parameter: str, given: Iterable[str], place: str) -> tuple[str, ...]:
    # A set's order differs between processes, which must all agree on a kind's oldest name.
    unordered = parameter == "formerly" and isinstance(given, set | frozenset)
    if isinstance(given, Iterable) and not isinstance(given, str) and not unordered:
        names = tuple(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise RoutingError(f"{parameter} at {place} is a list of names, such as ['send_receipt'], not {given!r}.")


def check_queue_name(name: object, place: str) -> None:
    if not isinstance(name, str) or not _QUEUE_NAME.fullmatch(name):
        fix = "Start with a letter or '_', and go on with ASCII letters, digits, '_', '-' or '.'."
    elif len(name) > MAX_QUEUE_NAME:
        fix = f"Keep it to {MAX_QUEUE_NAME} characters."
    elif name.endswith((".DQ", ".XQ")):
        fix = "Dramatiq reserves the endings .DQ and .XQ."
    else:
        return
    raise RoutingError(f"{name!r} at {place} cannot be a queue's name. {fix}")


def _check_count(queue: str, setting: str, value: object, place: str) -> None:
    if type(value) is not int or not 1 <= value < 2**31:
        raise RoutingError(
            f"queue {queue!r} has {setting}={value!r} at {place}. Give a whole number of at least 1."
        )


def _check_retention(queue: str, setting: str, value: object, place: str) -> None:
    if value is not None and not (isinstance(value, timedelta) and timedelta(0) < value <= MAX_KEEP):
        raise RoutingError(
            f"queue {queue!r} has {setting}={value!r} at {place}. "
            "Give a positive timedelta of up to 50 years, such as timedelta(days=30)."
        )
