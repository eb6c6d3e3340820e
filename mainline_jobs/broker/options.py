"""Checking actor and send options, and turning them into plain data."""

import functools
import math
import uuid
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import dramatiq

from mainline_jobs.errors import OptionError, nearest
from mainline_jobs.model import MAX_KEY_BYTES, STATES
from mainline_jobs.routing import CALLBACKS as CALLBACKS
from mainline_jobs.schedules import LONGEST

ACTOR_ONLY = frozenset({"cron", "timezone", "every", "catch_up", "rate_limit"})
SEND_ONLY = frozenset({"queue", "run_at", "priority", "unique_key", "concurrency_key", "after", "delay"})

_MILLISECONDS = ("delay", "min_backoff", "max_backoff", "time_limit", "max_age", "result_ttl")
# Dramatiq's own middleware writes these into messages.
_INTERNAL = frozenset(
    {
        "eta",
        "retries",
        "traceback",
        "requeue_timestamp",
        "group_completion_uuid",
        "group_completion_callbacks",
    }
)
# What other job systems call our options.
_ALIASES = {
    alias: name
    for name, aliases in {
        "queue": ("queue_name",),
        "delay": ("countdown", "schedule_in"),
        "after": ("depends_on", "parents"),
        "run_at": ("scheduled_at", "schedule_at", "run_after"),
        "unique_key": ("unique", "queueing_lock"),
        "concurrency_key": ("concurrency", "lock"),
        "max_age": ("expires",),
        "time_limit": ("soft_time_limit",),
        "cron": ("schedule", "periodic"),
        "every": ("interval",),
        "timezone": ("tz",),
    }.items()
    for alias in aliases
}
_LONGEST = LONGEST / timedelta(milliseconds=1)


class ActorOptions(set[str]):
    """A broker's actor options. `@dramatiq.actor` subtracts them from those that it was given, and would
    blame any that are left on a missing middleware: that subtraction is the only place to say better.
    """

    def __rsub__(self, given: Any) -> Any:
        for name in sorted(name for name in given if name not in self):
            raise OptionError(no_actor_option(name, self))
        return set()


def no_actor_option(name: str, known: Iterable[str]) -> str:
    meant = _ALIASES.get(name, name)
    if meant == "queue":
        fix = " Route the kind with registry.add_kind(kind, queue=...)."
    elif meant in SEND_ONLY:
        fix = f" {meant} is an option of a send: pass it to send_with_options."
    elif name in ("budget", "fleet_limit", "max_wait"):
        fix = " It is an option of the queue: pass it to registry.add_queue."
    else:
        fix = (
            nearest(meant, {*known, "priority"}) or " If it is a middleware's, add that to the broker first."
        )
    return f"there is no actor option {name!r}.{fix}"


def milliseconds(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        value = value / timedelta(milliseconds=1)
        value = int(value) if value.is_integer() else value
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise OptionError(f"{name} is a timedelta or a number of milliseconds, not {value!r}.")
    if name in ("delay", "result_ttl") and value > _LONGEST:
        raise OptionError(f"{name} is more than 100 years. Mind that a number is in milliseconds.")
    if value < 0 and name != "delay":
        raise OptionError(f"{name} cannot be negative.")
    return max(value, 0)


def check_priority(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not -(2**31) < value < 2**31:
        raise OptionError(f"priority is a whole number within ±2**31, lower first, not {value!r}.")
    return int(value)


def rate_limit_of(options: Mapping[str, Any]) -> tuple[int, timedelta] | None:
    match options.get("rate_limit"):
        case None:
            return None
        case (int(count), timedelta() as period) if 1 <= count < 2**31 and timedelta(0) < period <= LONGEST:
            return int(count), period
        case other:
            raise OptionError(
                f"rate_limit is a count and a period, such as (100, timedelta(minutes=1)), not {other!r}."
            )


def shared_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Dramatiq's options, which both actors and sends take, in the form that its middleware reads."""
    plain = dict(options)
    for name in _MILLISECONDS:
        if plain.get(name) is not None:
            plain[name] = milliseconds(name, plain[name])
    for name in CALLBACKS:
        if isinstance(plain.get(name), dramatiq.Actor):
            plain[name] = plain[name].actor_name
    retries = plain.get("max_retries")
    if retries is not None and (not isinstance(retries, int | float) or retries < 0):
        raise OptionError(f"max_retries is a number of at least 0, or None for no end, not {retries!r}.")
    return plain


def refuse_misspelt(options: Iterable[str], known: Collection[str]) -> None:
    """Middleware may read any option from a message, so only a near miss of a known name is an error."""
    for name in options:
        if name in ACTOR_ONLY and name != "timezone":
            raise OptionError(f"{name} is an option of the actor, not of a send. Move it to the decorator.")
        if name in SEND_ONLY or name in known or name in _INTERNAL:
            continue
        if hint := _near_miss(name, frozenset(known)):
            raise OptionError(f"there is no send option {name!r}.{hint}")


# Cached, because a middleware's own option comes here with every send.
@functools.lru_cache(maxsize=1000)
def _near_miss(name: str, known: frozenset[str]) -> str:
    return nearest(
        _ALIASES.get(name, name), (known | SEND_ONLY | {"args", "kwargs"}) - ACTOR_ONLY, cutoff=0.8
    )


def send_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check a message's options and make them encodable. Options that have been through this pass again."""
    plain = shared_options(options)
    if plain.get("priority") is not None:
        plain["priority"] = check_priority(plain["priority"])
    if plain.get("run_at") is not None:
        plain["run_at"] = _run_at(plain["run_at"])
    for name in ("unique_key", "concurrency_key"):
        if plain.get(name) is not None:
            plain[name] = _key(name, plain[name])
    if isinstance(plain.get("eta"), datetime):
        raise OptionError("there is no send option 'eta'. Did you mean 'run_at'?")
    if plain.get("unique_key") is not None and "group_completion_uuid" in plain:
        raise OptionError(
            "a job in a group with a completion callback cannot have a unique_key: if it matched, the "
            "group would never complete. Send the callback with after=[...] instead."
        )
    if (after := plain.get("after")) is not None:
        several = isinstance(after, Iterable) and not isinstance(after, str | Mapping)
        plain["after"] = [parent for item in (after if several else [after]) for parent in _parents(item)]
    return plain


def check_state(state: str | None) -> None:
    if state not in (None, *STATES):
        hint = nearest(state, STATES) or f" The states are {', '.join(STATES)}."
        raise OptionError(f"there is no state {state!r}.{hint}")


def job_id(value: object) -> str:
    """A job's id in its canonical form, from a message or an id."""
    try:
        return str(uuid.UUID(str(getattr(value, "message_id", value)).strip()))
    except ValueError:
        raise OptionError(
            f"{str(value)[:80]!r} is not a job's id, which is its message_id: a UUID."
        ) from None


def _run_at(value: object) -> str:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(moment, datetime) and moment.utcoffset() is not None:
            return moment.astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        pass
    fix = "For a span of time, use delay." if isinstance(value, timedelta) else "Try datetime.now(UTC) + ..."
    raise OptionError(f"run_at is a datetime with a timezone, not {value!r}. {fix}")


def _key(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | uuid.UUID) or value == "":
        raise OptionError(f"{name} is a non-empty string, an integer or a UUID, not {str(value)[:80]!r}.")
    key = str(value)
    if len(key) > MAX_KEY_BYTES or len(key.encode(errors="replace")) > MAX_KEY_BYTES:
        raise OptionError(f"{name} is longer than {MAX_KEY_BYTES} bytes. Use a hash of it.")
    if "\0" in key or key.encode(errors="replace").decode() != key:
        raise OptionError(f"{name} holds a NUL or half a surrogate pair. Use a hash of it.")
    return key


def _parents(item: object) -> list[list[Any]]:
    """Each parent as its id and, where known, when its message was made."""
    match item:
        case dramatiq.Message() | dramatiq.MessageProxy():
            return [[job_id(item), item.message_timestamp]]
        case {"message_id": id, "message_timestamp": made}:  # As a pipeline or a callback holds one.
            return [[job_id(id), made]]
        case dramatiq.pipeline():
            return _parents(item.messages[-1])
        case dramatiq.group():
            return [parent for child in item.children for parent in _parents(child)]
        case str() | uuid.UUID():
            return [[job_id(item), None]]
        case [str(id), int() | None as made]:
            return [[job_id(id), made]]
    raise OptionError(
        f"after is a list of messages, such as those that send returns, not of {type(item).__name__}."
    )
