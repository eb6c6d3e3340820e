"""Checking a send's options, and turning them into plain data."""

import functools
import logging
import uuid
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import dramatiq

from mainline_jobs.errors import OptionError, nearest
from mainline_jobs.model import MAX_KEY_BYTES, TYPED
from mainline_jobs.options import (
    ACTOR_ONLY,
    ALIASES,
    SEND_ONLY,
    check_priority,
    job_id,
    milliseconds,
    shared_options,
)
from mainline_jobs.routes import CALLBACKS
from mainline_jobs.schedules import LONGEST
from mainline_jobs.secret import RULES

logger = logging.getLogger("mainline_jobs.broker")

_QUIET_PERIODS = 10  # By default, debounced sends can put their job off for this many quiet periods.
_BUILT_IN = SEND_ONLY | {
    *CALLBACKS,
    *("args", "kwargs", "max_retries", "min_backoff", "max_backoff", "max_age", "time_limit"),
    *("notify_shutdown", "store_results", "result_ttl", "pipe_ignore"),
}
# An app may well use these two names for its own options.
_NOT_FOR_SENDS = ACTOR_ONLY - {"timezone", "secret"}
# Dramatiq's middleware writes these into messages, except the last two, which our broker writes.
_INTERNAL = frozenset(
    {
        "eta",
        "retries",
        "traceback",
        "requeue_timestamp",
        "group_completion_uuid",
        "group_completion_callbacks",
        RULES,
        TYPED,
    }
)


def refuse_misspelt(options: Iterable[str], known: Collection[str], stored: bool = False) -> None:
    """Refuse only typos and other systems' names for our options, since middleware may read any option.

    A message that is `stored` in a schedule or a pipeline was checked by the process that sent it.
    """
    if stored:
        return
    for name in options:
        if name in _NOT_FOR_SENDS:
            raise OptionError(f"{name} is an option of the actor, not of a send. Move it to the decorator.")
        if name in _BUILT_IN or name in known or name in _INTERNAL:
            continue
        # periodiq declares `periodic`, and sends `scheduled_at` without declaring it.
        if name != "scheduled_at" or "periodic" not in known:
            _check_undeclared(name)


# The cache makes it warn once for each name, although a library's option comes with every send.
@functools.lru_cache(maxsize=1000)
def _check_undeclared(name: str) -> None:
    if (meant := ALIASES.get(name)) in _BUILT_IN or meant in _NOT_FOR_SENDS:
        where = "" if meant in _BUILT_IN else " in the actor's decorator"
        # Other job systems give these in seconds, and a bare number here is in milliseconds.
        if meant in ("delay", "max_age", "time_limit"):
            where = ", with a timedelta"
        raise OptionError(
            f"there is no send option {name!r}, so it would have no effect. Use {meant!r}{where}. "
            f"If a middleware of yours reads it, declare it: broker.actor_options.add({name!r})."
        )
    if name.startswith("_"):  # A middleware's private note, such as Sentry's trace headers.
        return
    for ours in sorted(_BUILT_IN - {"cost"}):  # "cost" is one typo away from ordinary words, such as "host".
        if _one_typo_apart(name.lower().replace("_", ""), ours.replace("_", "")):
            raise OptionError(f"there is no send option {name!r}. Did you mean {ours!r}?")
    logger.warning(
        "Nothing declares the send option %r, so it has no effect unless a middleware reads it.%s",
        name,
        nearest(name, _BUILT_IN, cutoff=0.8),
    )


def _one_typo_apart(a: str, b: str) -> bool:
    """Equal but for one letter that is added, missing, wrong, or swapped with the next."""
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def send_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check a message's options and make them encodable. Its own output is valid input."""
    plain = shared_options(options)
    if plain.get("priority") is not None:
        plain["priority"] = check_priority(plain["priority"])
    if plain.get("run_at") is not None:
        plain["run_at"] = _run_at(plain["run_at"])
    for name in ("unique_key", "concurrency_key", "idempotency_key"):
        if plain.get(name) is not None:
            plain[name] = check_key(name, plain[name])
    if plain.get("debounce") is not None:
        plain["debounce"] = _debounce(plain["debounce"])
    if plain.get("cost") is not None:
        plain["cost"] = _cost(plain["cost"])
    if isinstance(plain.get("eta"), datetime):
        raise OptionError("there is no send option 'eta'. Did you mean 'run_at'?")
    if (after := plain.get("after")) is not None:
        several = isinstance(after, Iterable) and not isinstance(after, str | Mapping)
        plain["after"] = [parent for item in (after if several else [after]) for parent in _parents(item)]
    return plain


def _run_at(value: object) -> str:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(moment, datetime) and moment.utcoffset() is not None:
            return moment.astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        pass
    fix = "For a span of time, use delay." if isinstance(value, timedelta) else "Try datetime.now(UTC) + ..."
    raise OptionError(f"run_at is a datetime with a timezone, not {value!r}. {fix}")


def _debounce(value: object) -> list[float]:
    """The quiet period and the longest wait, in milliseconds."""
    longest = LONGEST / timedelta(milliseconds=1)
    match value:
        case [first, second]:
            quiet, at_most = milliseconds("debounce", first), milliseconds("debounce", second)
        case timedelta():
            quiet = milliseconds("debounce", value)
            at_most = min(_QUIET_PERIODS * quiet, longest)
        case _:  # A bare number might mean seconds or milliseconds.
            raise OptionError(f"debounce is a timedelta, such as timedelta(seconds=30), not {value!r}.")
    if not 0 < quiet <= at_most <= longest:
        raise OptionError(
            "debounce is a quiet period above zero, or that and a longest wait that is no shorter, of up to "
            f"100 years, such as (timedelta(seconds=30), timedelta(minutes=5)), not {value!r}."
        )
    return [quiet, at_most]


def _cost(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value < 2**31:
        raise OptionError(f"cost is a whole number from 1 to 2**31 - 1, not {value!r:.80}.")
    return int(value)


def check_key(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | uuid.UUID) or value == "":
        raise OptionError(f"{name} is a non-empty string, an integer or a UUID, not {str(value)[:80]!r}.")
    key = str(value)
    if len(key) > MAX_KEY_BYTES or len(key.encode(errors="replace")) > MAX_KEY_BYTES:
        raise OptionError(f"{name} is longer than {MAX_KEY_BYTES} bytes. Use a hash of it.")
    if "\0" in key or key.encode(errors="replace").decode() != key:
        raise OptionError(f"{name} holds a NUL or half a surrogate pair. Use a hash of it.")
    return key


def check_step_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise OptionError(f"a step's or signal's name is 1 to 200 printable characters, not {name!r:.80}.")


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
