"""The options that actors take, and the checks that sends and commands share with them."""

import math
import uuid
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import dramatiq

from mainline_jobs.errors import OptionError, nearest
from mainline_jobs.model import STATES
from mainline_jobs.routes import CALLBACKS
from mainline_jobs.schedules import LONGEST

ACTOR_ONLY = frozenset(
    {"secret", "batch", "cron", "timezone", "every", "catch_up", "overlap", "rate_limit", "tenant_rate_limit"}
    | {"limit"}
)
SEND_ONLY = frozenset(
    {
        *("queue", "run_at", "priority", "unique_key", "concurrency_key", "after", "delay", "tenant"),
        *("cost", "idempotency_key", "debounce"),
    }
)

_MILLISECONDS = ("delay", "min_backoff", "max_backoff", "time_limit", "max_age", "result_ttl")
# What other job systems call our options.
ALIASES = {
    alias: name
    for name, aliases in {
        "queue": ("queue_name", "_queue_name"),
        "delay": ("countdown", "schedule_in", "_defer_by"),
        "after": ("depends_on", "parents"),
        "run_at": ("scheduled_at", "schedule_at", "run_after", "_defer_until"),
        "unique_key": ("unique", "queueing_lock", "dedupe_key"),
        "concurrency_key": ("concurrency", "lock"),
        "max_age": ("expires", "_expires"),
        "max_retries": ("max_attempts", "max_tries", "retry_policy"),
        "time_limit": ("soft_time_limit", "job_timeout"),
        "on_success": ("link",),
        "on_failure": ("link_error",),
        "cron": ("schedule", "periodic"),
        "every": ("interval",),
        "timezone": ("tz",),
    }.items()
    for alias in aliases
}
# Advice for the options of a Celery task that have no direct equivalent here.
_FROM_CELERY = {
    "bind": "Remove it and the `self` parameter, and call current_job().",
    "name": "The kind is the function's name, or actor_name.",
    "autoretry_for": "Every error is retried, but for those in throws. retry_when takes a function.",
    "acks_late": "Remove it: a job always runs again if its worker dies.",
    "ignore_result": "A result is kept only with store_results=True.",
    **dict.fromkeys(
        ("default_retry_delay", "retry_backoff", "retry_backoff_max", "retry_jitter"),
        "Retries always back off, with jitter. Give min_backoff and max_backoff, each a timedelta.",
    ),
}
_LONGEST = LONGEST / timedelta(milliseconds=1)


def no_actor_option(name: str, known: Iterable[str]) -> str:
    meant = ALIASES.get(name, name)
    if meant == "queue":
        fix = " Route the kind with registry.add_kind(kind, queue=...)."
    elif meant in SEND_ONLY:
        fix = f" {meant} is an option of a send: pass it to send_with_options."
    elif name in ("budget", "fleet_limit", "max_wait", "tenant_limit", "fair"):
        fix = " It is an option of the queue: pass it to registry.add_queue."
    elif name == "rate":
        fix = " Use rate_limit, or to share it among kinds, registry.add_limit and limit=NAME."
    elif name in _FROM_CELERY:
        fix = f" {_FROM_CELERY[name]}"
    else:
        fix = (
            nearest(meant, {*known, "priority"}, cutoff=0.7)
            or " If it is a middleware's, add that to the broker first."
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


def shared_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options that both actors and sends take, and convert them for Dramatiq's middleware."""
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
