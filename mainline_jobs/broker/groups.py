"""Dramatiq's groups. A completion callback is sent with the members, as a job that comes `after` them all."""

import functools
from collections.abc import Iterator
from typing import Any

import dramatiq
from dramatiq.middleware import GroupCallbacks

from mainline_jobs.errors import OptionError
from mainline_jobs.model import MEMBERS
from mainline_jobs.sending.messages import Message, clock, new_id
from mainline_jobs.sending.sender import Sender

_dramatiq_run = dramatiq.group.run


@functools.wraps(_dramatiq_run)
def _run(group: dramatiq.group, *, delay: Any = None) -> dramatiq.group:
    broker: Any = group.broker
    ours = isinstance(getattr(broker, "sender", None), Sender)
    # An app that adds Dramatiq's own middleware keeps its groups' counts in that one's backend.
    counted = any(isinstance(one, GroupCallbacks) for one in broker.middleware)
    if group.completion_callbacks and ours and not counted:
        broker.enqueue_many(list(_messages(group, delay)))
        return group
    _dramatiq_run(group, delay=delay)  # type: ignore[no-untyped-call, unused-ignore]
    return group


def _messages(group: dramatiq.group, delay: Any) -> Iterator[Message]:
    last_steps = []
    tenants = set()
    for member in group.children:
        if isinstance(member, dramatiq.group):
            raise OptionError(
                "a group with a completion callback cannot hold another group. "
                "Flatten it, or send the callback with after=[group]."
            )
        steps = member.messages if isinstance(member, dramatiq.pipeline) else [member]
        last_steps.append(steps[-1].message_id)
        tenants.add(str(steps[0].options.get("tenant") or ""))
        yield steps[0].copy(options={"delay": delay}) if delay else steps[0]
    shared = {"tenant": tenants.pop()} if len(tenants) == 1 and "" not in tenants else {}
    for fields in group.completion_callbacks:
        # A copy, since one message may be the callback of several groups, or of several runs of one.
        options = shared | fields["options"] | {MEMBERS: (fields["message_id"], last_steps)}
        yield dramatiq.Message(**fields | {"message_id": new_id(clock.milliseconds()), "options": options})


def take_over_groups() -> None:
    """`group.run` has no hook for a broker, and fails for an empty group. Other brokers' are untouched."""
    dramatiq.group.run = _run  # type: ignore[method-assign, assignment, unused-ignore]
