"""The steps that wait. Each returns if its wait is over, and otherwise suspends the job."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import dramatiq
from dramatiq.results import ResultFailure

from mainline_jobs.errors import OptionError
from mainline_jobs.kinds import result_from
from mainline_jobs.model import CALLER, NewJob
from mainline_jobs.schedules import LONGEST
from mainline_jobs.sending.messages import Message
from mainline_jobs.steps.journal import Journal
from mainline_jobs.store import steps
from mainline_jobs.store.steps import ChildEnding, StepKey
from mainline_middleware import Suspend

# The longest snooze. The database wakes the job sooner, when what it waits for comes.
_NO_END = timedelta(days=36_500)


def check_due(what: str, due: object) -> None:
    if isinstance(due, datetime) and due.utcoffset() is not None:
        return
    if not isinstance(due, timedelta) or abs(due) > LONGEST:
        raise OptionError(
            f"{what} is a timedelta of up to 100 years or a datetime with a timezone, not {due!r}."
        )


def wait(journal: Journal, key: StepKey, due: timedelta | datetime | None) -> Any:
    """Sleep, or wait for a signal and return its payload."""
    state = journal.find(key)
    if state is None or state.ending is None:
        seconds = due.total_seconds() if isinstance(due, timedelta) else None
        until = due.isoformat() if isinstance(due, datetime) else None
        state = journal.patiently(lambda: steps.wait(journal.database, journal.fence, key, seconds, until))
    if state.ending is None:
        raise Suspend(
            _NO_END if state.remaining is None else min(timedelta(seconds=state.remaining), _NO_END)
        )
    if state.ending == "timeout":
        raise TimeoutError(f"no signal {key.name!r} came in time")
    return None if state.value is None else json.loads(state.value)


def prepare_children(
    journal: Journal, name: str, messages: Iterable[Message]
) -> list[tuple[Message, NewJob]]:
    if not isinstance(messages, Iterable):
        raise OptionError(f"step {name!r} takes a list of messages. For one, write [actor.message(...)].")
    children, ids = [], set()
    for message in messages:
        if not isinstance(message, dramatiq.Message):
            raise OptionError(
                f"step {name!r} cannot call a {type(message).__name__}. Give messages: actor.message(...)."
            )
        if message.options.get("unique_key") is not None:
            raise OptionError(
                f"step {name!r} cannot call a job with a unique_key, which might be somebody else's job. "
                "A call sends its children once without one."
            )
        if message.message_id in ids:
            raise OptionError(
                f"step {name!r} was given the same message of {message.actor_name!r} twice. "
                "Each is one job, so call actor.message(...) for each."
            )
        ids.add(message.message_id)
        children.append(journal.sender.prepare(message.copy(options={CALLER: journal.fence.job})))
    return children


def call(journal: Journal, key: StepKey, messages: Iterable[Message], return_exceptions: bool) -> list[Any]:
    database, fence = journal.database, journal.fence
    state = journal.find(key)
    if state is None:
        children = prepare_children(journal, key.name, messages)
        journal.patiently(lambda: steps.begin_call(database, fence, key, [job for _, job in children]))
        journal.sender.announce(message for message, _ in children)
        if children:
            raise Suspend(_NO_END)
    if (state is None or state.ending != "done") and not journal.patiently(
        lambda: steps.end_call(database, fence, key, afresh=not return_exceptions)
    ):
        raise Suspend(_NO_END)

    results: list[Any] = []
    for child in journal.patiently(lambda: steps.child_endings(database, fence.job, key)):
        if child.ending == "done":
            results.append(child.result and result_from(journal.kinds, child.kind, child.result))
        elif return_exceptions:
            results.append(_failure(child))
        else:
            raise _failure(child)
    return results


def _failure(child: ChildEnding) -> ResultFailure:
    if child.ending == "dead":
        sort, text = child.error_type or "Rejected", child.error or ""
    else:
        sort, text = child.ending.capitalize(), f"The job was {child.ending}."
    # Without the child's text, which may quote an argument that only its own kind knows to be secret.
    return ResultFailure(f"{child.kind} {child.id} ended with {sort}", sort, text)
