"""A renamed kind is sent under its oldest name, which every deploy knows.

The database maps that to the name under which it stores the kind. So a new sender needs no new worker, and a
rollback strands no job, callback or schedule.
"""

import dataclasses
from typing import Any

from mainline_jobs.routes import CALLBACKS
from mainline_jobs.routing import Registry
from mainline_jobs.sending.messages import Message


def under_oldest_names(message: Message, registry: Registry) -> Message:
    """Rename the kinds in a message and its followers. Returns the same object if nothing changes."""
    name, options = registry.oldest_name(message.actor_name), _options(message.options, registry)
    if name == message.actor_name and options == message.options:
        return message
    return dataclasses.replace(message, actor_name=name, options=options)


def _options(given: dict[str, Any], registry: Registry) -> dict[str, Any]:
    def follower(fields: dict[str, Any]) -> dict[str, Any]:
        name = registry.oldest_name(fields["actor_name"])
        return fields | {"actor_name": name, "options": _options(fields["options"], registry)}

    options = given | {name: registry.oldest_name(given[name]) for name in CALLBACKS if given.get(name)}
    if target := given.get("pipe_target"):
        options["pipe_target"] = follower(target)
    if callbacks := given.get("group_completion_callbacks"):
        options["group_completion_callbacks"] = list(map(follower, callbacks))
    return options
