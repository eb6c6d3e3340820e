"""Checking the options of sends that share a job: by a key, by debounce or in a batch.

The merging itself is in merging.sql, batches.sql and idempotency.sql.
"""

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from mainline_jobs.batch import Batch
from mainline_jobs.errors import MessageError, OptionError
from mainline_jobs.kinds import Kind
from mainline_jobs.model import CALLER, MEMBERS, JobOptions
from mainline_jobs.routes import CALLBACKS
from mainline_jobs.sending.messages import Message

_FOR_THE_ACTOR = "Give it to the actor's decorator, where it applies to each batch."
_FOLLOWS = "Send what must follow it with after=[message], which waits for its batch."
_IS_DUE = "Its batch runs when that is full, or when its oldest item has waited long enough."
_KEEPS_EVERY_SEND = "A key picks one job out of several, but a batch keeps the items of every send."
# The options that a send to a batch cannot have, each with the advice for its error.
_NOT_IN_A_BATCH = {
    **dict.fromkeys(("delay", "run_at", "eta", "after"), _IS_DUE),
    **dict.fromkeys(("unique_key", "debounce", "idempotency_key"), _KEEPS_EVERY_SEND),
    **dict.fromkeys(("max_retries", "min_backoff", "max_backoff", "max_age", "time_limit"), _FOR_THE_ACTOR),
    **dict.fromkeys((*CALLBACKS, "store_results", "result_ttl", "notify_shutdown"), _FOR_THE_ACTOR),
    **dict.fromkeys(("pipe_target", "group_completion_uuid"), _FOLLOWS),
    MEMBERS: _IS_DUE,
    CALLER: "Send it from a step.run.",
}
_IN_WORDS = {
    "pipe_target": "have a pipeline after it",
    "group_completion_uuid": "be counted by the GroupCallbacks middleware",
    MEMBERS: "be a group's callback",
    CALLER: "be the job of a step.call",
}
_SINCE_VERSION_3 = ("idempotency_key", "debounce", "cost")


def refuse_combinations(kind: Kind | None, options: Mapping[str, Any], delay: float | None = None) -> None:
    """Refuse options that conflict. `options` come from `send_options`, and `delay` from `enqueue`."""
    debounce = options.get("debounce")
    keyed = options.get("idempotency_key") is not None
    if not (debounce or keyed or (kind and kind.batch)):
        return
    given = {name for name, value in options.items() if value is not None and value != []}
    given = given | {"delay"} if delay or options.get("delay") else given - {"delay"}
    if kind and kind.batch:
        for name in sorted(given & _NOT_IN_A_BATCH.keys()):
            raise OptionError(
                f"{kind.name!r} takes batches, so its sends share a job and one of them cannot "
                f"{_IN_WORDS.get(name, f'have {name}')}. {_NOT_IN_A_BATCH[name]}"
            )
    if keyed and given & {"unique_key", "debounce"}:
        raise OptionError(
            "idempotency_key asks for a job of its own, while unique_key and debounce let another send's job "
            "stand in for it. Keep one of them."
        )
    if keyed and CALLER in given:
        raise OptionError(
            "step.call cannot call a job with an idempotency_key, which might be somebody else's job. "
            "A call sends its children once without one."
        )
    if debounce:
        _check_debounce(given, debounce[0], options.get("max_age") or _max_age(kind))


def _max_age(kind: Kind | None) -> float | None:
    return kind.actor.options.get("max_age") if kind else None


def _check_debounce(given: set[str], quiet: float, max_age: float | None) -> None:
    if "unique_key" not in given:
        raise OptionError("debounce needs a unique_key, which says which sends belong together. Add one.")
    for name in sorted(given & {"delay", "run_at", "eta"}):
        raise OptionError(f"the send has both debounce and {name}, which each say when it runs. Keep one.")
    if given & {"after", MEMBERS}:
        raise OptionError(
            "a debounced job stands for many sends, so it cannot wait for the parents or the group of one. "
            "Have a job that comes after them make the debounced send."
        )
    if max_age and max_age <= quiet:
        raise OptionError("the job would expire before it was due. Make max_age longer than debounce.")


def as_batch_send(message: Message, batch: Batch) -> Message:
    """Check that a send to a batch has one list, and make that its first positional argument."""
    match [*message.args, *message.kwargs.values()]:
        case [list() | tuple() as items]:
            if len(items) > batch.size:
                raise MessageError(
                    f"{message.actor_name!r} cannot be sent {len(items):,} items at once, since a batch has "
                    f"{batch.size:,} at most and a send is never split. Send them in several lists."
                )
            return dataclasses.replace(message, args=(list(items),), kwargs={})
    raise MessageError(
        f"{message.actor_name!r} takes batches, so it is sent one list. For one item, write send([item])."
    )


def with_merging(
    job_options: JobOptions, kind: Kind | None, message: Message, options: Mapping[str, Any]
) -> JobOptions:
    """Add what the database needs to batch or debounce this send."""
    if kind and kind.batch:
        # An empty list counts as one item, so that a batch has a bounded number of sends.
        items = len(message.args[0]) or 1
        return job_options._replace(
            delay=kind.batch.wait / timedelta(seconds=1), items=items, batch_size=kind.batch.size
        )
    if debounce := options.get("debounce"):
        return job_options._replace(delay=debounce[0] / 1000, at_most=debounce[1] / 1000)
    return job_options


def followers_need_version_3(options: Mapping[str, Any], kinds: Mapping[str, Kind]) -> bool:
    """Whether a later pipeline step or group callback uses a feature that schema version 2 lacks.

    A worker of that version would send it without the feature, so must not claim this job.
    """
    for fields in (options.get("pipe_target"), *(options.get("group_completion_callbacks") or ())):
        if fields and (
            any(name in fields["options"] for name in _SINCE_VERSION_3)
            or ((kind := kinds.get(fields["actor_name"])) and kind.batch)
            or followers_need_version_3(fields["options"], kinds)
        ):
            return True
    return False
