"""A message whose arguments the encoder cannot write, made into one that it can."""

from collections.abc import Mapping
from typing import Any

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError
from mainline_jobs.kinds import Kind
from mainline_jobs.model import TYPED


def plain_fields(fields: dict[str, Any], kinds: Mapping[str, Kind]) -> dict[str, Any]:
    """A message's fields with its typed arguments dumped, and likewise the messages that follow from it."""
    name, args, kwargs = fields["actor_name"], fields["args"], fields["kwargs"]
    options = dict(fields["options"])
    if kind := kinds.get(name):
        args, kwargs, places = kind.types.dump_arguments(args, kwargs)
        if places:  # A pipeline's step has some already when the last step's result is added.
            options[TYPED] = list(dict.fromkeys([*options.get(TYPED, ()), *places]))
    else:
        for place, value in [*enumerate(args), *kwargs.items()]:
            if encoding.is_foreign(value):
                raise MessageError(
                    f"{name!r} cannot be sent: {encoding.argument_label(place, ())} cannot be encoded "
                    "without the actor's annotations. Import the module that declares it, or pass plain data."
                )
    if target := options.get("pipe_target"):
        options["pipe_target"] = plain_fields(target, kinds)
    if callbacks := options.get("group_completion_callbacks"):
        options["group_completion_callbacks"] = [plain_fields(one, kinds) for one in callbacks]
    return fields | {"args": args, "kwargs": kwargs, "options": options}
