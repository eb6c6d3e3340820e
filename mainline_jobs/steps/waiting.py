"""The steps that wait: for a time, a signal, an event or called jobs. These functions block."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import dramatiq
from dramatiq.results import ResultFailure

from mainline_jobs.errors import MessageError, OptionError, StoredValueError
from mainline_jobs.kinds import result_from
from mainline_jobs.model import CALLER
from mainline_jobs.schedules import LONGEST
from mainline_jobs.sending.messages import Message, assemble
from mainline_jobs.steps import inputs, joining
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.live_step import LiveStep
from mainline_jobs.store import steps
from mainline_jobs.store.steps import ChildEnding, Sort, StoredStep, WaitRequest
from mainline_middleware import Cancelled

# The delay of a wait with no timeout. The database wakes the job when what it waits for comes.
NO_END = timedelta(days=36_500)


class WaitSpec(NamedTuple):
    """What a step waits for."""

    due: timedelta | datetime | None = None
    signals: Sequence[str] | None = None
    messages: Sequence[Message] = ()
    return_exceptions: bool = False
    tries: int | None = None  # For a backoff.
    # Whether the wait is part of a clean-up, and so goes on although the job is cancelled. A wait for a
    # signal or an event never does, since that may never come.
    cleaning_up: bool = False


def check_due(what: str, due: object) -> None:
    if isinstance(due, datetime) and due.utcoffset() is not None:
        return
    if not isinstance(due, timedelta) or abs(due) > LONGEST:
        raise OptionError(
            f"{what} is a timedelta of up to 100 years or a datetime with a timezone, not {due!r}."
        )


def check_children(name: str, messages: Iterable[Message]) -> list[Message]:
    if not isinstance(messages, Iterable):
        raise OptionError(f"step {name!r} takes a list of messages. For one, write [actor.message(...)].")
    children = {}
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
        if message.message_id in children:
            raise OptionError(
                f"step {name!r} was given the same message of {message.actor_name!r} twice. "
                "Each is one job, so call actor.message(...) for each."
            )
        children[message.message_id] = message
    return list(children.values())


def wait(journal: Journal, sort: Sort, name: str, spec: WaitSpec) -> Any:
    """Return what the step gives if its wait is over, and otherwise suspend the job."""
    digests = (
        inputs.of_call(spec.messages, "", journal.shared.kinds) if sort == "call" else Digests("", "", "", {})
    )
    step = journal.reach(journal.number(sort, name), digests, sys.exception())
    if (ended := step.ended) is None:
        journal.check_same_path()
        if journal.cancellation.due and not spec.cleaning_up:
            raise journal.cancelled(step)
        begin(journal, step, spec, joining.before_wait(journal))
        journal.start_again_if_replaying()
        if spec.messages and step.stored is None:
            _suspend(journal, NO_END, step)
        ended = wait_out(journal, step, spec)
    return result(journal, step, spec, ended)


def begin(journal: Journal, step: LiveStep, spec: WaitSpec, joined: joining.Joined | None) -> None:
    """Before a new wait: make what came before it final, and send a call's children."""
    if journal.has_pending_endings:
        journal.finalize_endings(step, *joined or ())
    if step.key.sort == "call" and step.stored is None:
        sender, fence = journal.shared.sender, journal.fence
        children = [sender.prepare(_called_by(message, fence.job)) for message in spec.messages]
        jobs, inputs = [job for _, job in children], str(step.digests)
        journal.retry_in_outage(
            lambda: steps.begin_call(
                journal.database, fence, step.key, jobs, step.began, inputs, spec.cleaning_up
            )
        )
        sender.announce(message for message, _ in children)


def _called_by(message: Message, caller: str) -> Message:
    """A copy that names its caller. `Message.copy` takes four times as long, and a call may have 50,000."""
    return assemble(
        message.queue_name,
        message.actor_name,
        message.args,
        message.kwargs,
        message.options | {CALLER: caller},
        message.message_id,
        message.message_timestamp,
    )


def store_backoff(journal: Journal, backoff: LiveStep, spec: WaitSpec) -> None:
    """Count a step's failed try and start its backoff, leaving the job's other waits as they are."""
    asked = [_as_wait(backoff, spec)]
    journal.retry_in_outage(lambda: steps.wait(journal.database, journal.fence, asked, None))


def wait_out(journal: Journal, step: LiveStep, spec: WaitSpec) -> StoredStep:
    """Return the stored ending of a wait that is over, and otherwise suspend the job."""
    ended, delay = look(journal, [(step, spec)], reserve_positions(journal, 1))
    return ended[step] if ended else _suspend(journal, delay, step)


def _suspend(journal: Journal, delay: timedelta, step: LiveStep) -> NoReturn:
    try:
        journal.suspend(delay, [step])
    finally:
        joining.prevent_commit(journal)


def reserve_positions(journal: Journal, count: int) -> int:
    """Reserve `count` places in the order of the run's endings, and return the first."""
    return next(iter(list(islice(journal.order, count))))


def look(
    journal: Journal, waits: Sequence[tuple[LiveStep, WaitSpec]], position: int
) -> tuple[dict[LiveStep, StoredStep], timedelta]:
    """Ask the database about the waits. Returns those that have ended, and how soon the next is due."""
    database, fence = journal.database, journal.fence
    asked = [_as_wait(step, spec) for step, spec in waits]
    ended, delay = {}, NO_END
    for state in journal.retry_in_outage(lambda: steps.wait(database, fence, asked, position)):
        step = waits[state.place][0]
        if state.ending is None:
            delay = min(delay, NO_END if state.remaining is None else timedelta(seconds=state.remaining))
            continue
        children = _children(journal, step) if step.key.sort == "call" else ()
        ended[step] = StoredStep(state.ending, state.value, state.position, children=children)
        journal.secrets.note_step(step.key.sort, step.key.name, state.value)
        journal.has_new_steps |= state.position is not None
        if journal.spans and step.key.sort not in ("backoff", "timer"):
            journal.spans.wait_ended(step.key, state.trace)
    return ended, delay


def result(
    journal: Journal, step: LiveStep, spec: WaitSpec, ended: StoredStep, position: int | None = None
) -> Any:
    """What a wait that has ended returns or raises. `position` is for a failed call that has none yet."""
    error: BaseException
    if ended.ending == "cancelled":
        error = Cancelled()
    elif ended.ending == "timeout":
        error = TimeoutError(f"no {_awaited(step, spec)} came in time")
    elif ended.ending == "failed" and not spec.return_exceptions:
        error = next(_failure(child) for child in ended.children if child.ending != "done")
        if ended.position is None:  # An operator may yet retry the child.
            journal.add_pending(step, "failed", error, position=position)
            raise error
    elif step.key.sort == "call":
        return [_result_of(journal, step, child) for child in ended.children]
    else:
        value = None if ended.value is None else json.loads(ended.value)
        return tuple(value or ()) if step.key.sort == "wait_for_any" else value
    journal.final_errors.append(error)
    raise error


def _as_wait(step: LiveStep, spec: WaitSpec) -> WaitRequest:
    due = spec.due
    return WaitRequest(
        *step.key,
        began=step.began,
        seconds=due.total_seconds() if isinstance(due, timedelta) else None,
        until=due.isoformat() if isinstance(due, datetime) else None,
        inputs=str(step.digests) if step.digests else None,
        signals=spec.signals,
        tries=spec.tries,
        afresh=not spec.return_exceptions,
    )


def _awaited(step: LiveStep, spec: WaitSpec) -> str:
    if step.key.sort == "wait_for_event":
        return f"event {step.key.name!r}"
    return "signal " + " or ".join(map(repr, spec.signals or [step.key.name]))


def _children(journal: Journal, step: LiveStep) -> list[ChildEnding]:
    found = journal.retry_in_outage(
        lambda: steps.child_endings(journal.database, journal.fence.job, step.key)
    )
    return found.get(step.key, [])


def _result_of(journal: Journal, step: LiveStep, child: ChildEnding) -> object:
    if child.ending != "done":
        return _failure(child)
    kinds = journal.shared.kinds
    try:
        return child.result and result_from(kinds, kinds.name_here(child.kind), child.result)
    except MessageError as error:
        journal.stop(StoredValueError(f"in step {step.key.name!r}, {error}"))


def _failure(child: ChildEnding) -> ResultFailure:
    if child.ending == "dead":
        sort, text = child.error_type or "Rejected", child.error or ""
    else:
        sort, text = child.ending.capitalize(), f"The job was {child.ending}."
    # Without the child's text, which may quote an argument that only its own kind knows to be secret.
    return ResultFailure(f"{child.kind} {child.id} ended with {sort}", sort, text)
