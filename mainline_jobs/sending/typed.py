"""Replacing the arguments that the encoder cannot write with plain data, by the actor's annotations."""

from collections.abc import Mapping
from typing import Any

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError
from mainline_jobs.kinds import Kind
from mainline_jobs.model import TYPED


def plain_fields(fields: dict[str, Any], kinds: Mapping[str, Kind]) -> dict[str, Any]:
    """Return a message's fields with typed arguments dumped, also in its pipeline and group callbacks."""
    name, args, kwargs = fields["actor_name"], fields["args"], fields["kwargs"]
    options = dict(fields["options"])
    if kind := kinds.get(name):
        args, kwargs, places = kind.types.dump_arguments(args, kwargs)
        # A pipeline's step may list some places already, from before the previous result was appended.
        if places:
            options[TYPED] = list(dict.fromkeys([*options.get(TYPED, ()), *places]))
    else:
        for place, value in [*enumerate(args), *kwargs.items()]:
            if encoding.is_unsupported(value):
                raise MessageError(
                    f"{name!r} cannot be sent: {encoding.argument_label(place, ())} cannot be encoded "
                    "without the actor's annotations. Import the module that declares it, or pass plain data."
                )
    if target := options.get("pipe_target"):
        options["pipe_target"] = plain_fields(target, kinds)
    if callbacks := options.get("group_completion_callbacks"):
        options["group_completion_callbacks"] = [plain_fields(one, kinds) for one in callbacks]
    return fields | {"args": args, "kwargs": kwargs, "options": options}
