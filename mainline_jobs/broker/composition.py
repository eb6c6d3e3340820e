"""Replacements for Dramatiq's `group.run` and `pipeline.run`, which give a broker no hook.

For any other broker, both call Dramatiq's original.
"""

import functools
from collections.abc import Iterator
from typing import Any

import dramatiq
from dramatiq.middleware import GroupCallbacks

from mainline_jobs.errors import OptionError
from mainline_jobs.model import MEMBERS
from mainline_jobs.options import milliseconds
from mainline_jobs.sending.messages import Message, clock, new_id
from mainline_jobs.sending.sender import Sender

_dramatiq_group_run = dramatiq.group.run
_dramatiq_pipeline_run = dramatiq.pipeline.run


def patch_composition() -> None:
    dramatiq.group.run = _run_group  # type: ignore[method-assign, assignment, unused-ignore]
    dramatiq.pipeline.run = _run_pipeline  # type: ignore[method-assign, assignment, unused-ignore]


def _is_ours(broker: dramatiq.Broker) -> bool:
    return isinstance(getattr(broker, "sender", None), Sender)


@functools.wraps(_dramatiq_pipeline_run)
def _run_pipeline(pipeline: dramatiq.pipeline, *, delay: Any = None) -> dramatiq.pipeline:
    # Dramatiq takes the longer of the two delays too, but cannot compare a timedelta with a number.
    broker: Any = pipeline.broker
    if _is_ours(broker):
        first = pipeline.messages[0]
        longest = max(milliseconds("delay", one or 0) for one in (delay, first.options.get("delay")))
        broker.enqueue(first, delay=longest or None)
    else:
        _dramatiq_pipeline_run(pipeline, delay=delay)  # type: ignore[no-untyped-call, unused-ignore]
    return pipeline


@functools.wraps(_dramatiq_group_run)
def _run_group(group: dramatiq.group, *, delay: Any = None) -> dramatiq.group:
    # A completion callback is stored together with the members, as a job that comes `after` them all.
    # But an app that has added Dramatiq's GroupCallbacks wants that middleware to count the members.
    broker: Any = group.broker
    counted = any(isinstance(one, GroupCallbacks) for one in broker.middleware)
    if group.completion_callbacks and _is_ours(broker) and not counted:
        broker.enqueue_many(list(_members_and_callbacks(group, delay)))
    else:
        _dramatiq_group_run(group, delay=delay)  # type: ignore[no-untyped-call, unused-ignore]
    return group


def _members_and_callbacks(group: dramatiq.group, delay: Any) -> Iterator[Message]:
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
        # The callback gets a new id, because one message may be the callback of several groups or runs.
        # The id of the app's own message then stands for the latest such job, in `why`, `show` and `after`.
        options = shared | fields["options"] | {MEMBERS: (fields["message_id"], last_steps)}
        yield dramatiq.Message(**fields | {"message_id": new_id(clock.milliseconds()), "options": options})
