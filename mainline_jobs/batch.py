"""An actor's `batch` option, and the one message that the sends of a batch are read as."""

import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, get_origin

from mainline_jobs.errors import OptionError
from mainline_jobs.model import TYPED
from mainline_jobs.schedules import LONGEST
from mainline_jobs.secret import RULES

MOST_ITEMS = 10_000  # `most_sends` in batches.sql must be larger than this.


class Batch(NamedTuple):
    size: int
    wait: timedelta


def batch_of(options: Mapping[str, Any], signature: inspect.Signature | None) -> Batch | None:
    """Check an actor's `batch` option, and return it, or None if the actor has none."""
    match options.get("batch"):
        case None:
            return None
        case (int(size), timedelta() as wait) if 2 <= size <= MOST_ITEMS and timedelta(0) <= wait <= LONGEST:
            batch = Batch(size, wait)
        case other:
            raise OptionError(
                f"batch is the most items, from 2 to {MOST_ITEMS:,}, and the longest wait for them, "
                f"such as (500, timedelta(seconds=5)), not {other!r}."
            )
    if signature is not None and not _takes_one_list(signature):
        raise OptionError(
            f"it takes batches, so it must have one parameter, which is a list, and not {signature}. "
            "Put whatever else a send has to say in its items."
        )
    if options.get("cron") or options.get("every"):
        raise OptionError("it has both batch and a schedule, but a tick has no items. Keep one of them.")
    if 0 < (options.get("max_age") or 0) <= wait / timedelta(milliseconds=1):
        raise OptionError("its jobs would expire while they wait for their batch. Make max_age longer.")
    return batch


def _takes_one_list(signature: inspect.Signature) -> bool:
    match list(signature.parameters.values()):
        case [only] if only.kind in (only.POSITIONAL_ONLY, only.POSITIONAL_OR_KEYWORD):
            # An annotation that is a string is not evaluated, because its class may not exist yet.
            named = get_origin(only.annotation) or only.annotation
            return named not in (str, bytes, int, float, bool, dict, set, frozenset, tuple)
        case parameters:  # A wrapper that takes *args hides the function's own parameters.
            return bool(parameters) and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL


def as_one_message(sends: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the messages of a batch's sends into one.

    It has the first send's id, the items of all, and the latest timestamp. It keeps only the options that are
    the same in all, so that one send's trace or context is never applied to the others. The exceptions are
    the lists of typed and of secret arguments, which get the entries of every send.
    """
    first = sends[0]
    shared = dict(first["options"])
    gathered: dict[str, dict[object, None]] = {TYPED: {}, RULES: {}}
    last = None
    for send in sends:
        if (options := send["options"]) != last:
            last = options
            shared = {name: value for name, value in shared.items() if options.get(name) == value}
            for name, values in gathered.items():
                values.update(dict.fromkeys(options.get(name, ())))
    shared.pop("cost", None)  # The job's row has the total cost.
    return first | {
        "args": [[item for send in sends for item in send["args"][0]]],
        "options": shared | {name: list(values) for name, values in gathered.items() if values},
        "message_timestamp": max([send["message_timestamp"] for send in sends]),
    }
