"""`broker.carry`: context variables that travel with a send to its job, and to all that follows from it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import dramatiq

from mainline_jobs.errors import ConfigurationError, MessageError
from mainline_jobs.sending.messages import Message

# The message option that holds the values, by their variables' names.
CARRIED = "_carried"
_TOKENS = "carried_tokens"
_UNSET = object()


class Carrier(dramatiq.Middleware):
    """Attaches the values to each send, and sets them around each job. `broker.carry` installs it."""

    needs_thread = False

    def __init__(self, settling: Callable[[], dramatiq.MessageProxy | None]) -> None:
        # Returns the job whose callbacks and next pipeline step are being sent, if any.
        self._settling = settling
        self._variables: dict[str, ContextVar[Any]] = {}

    def add(self, variable: ContextVar[Any]) -> None:
        if self._variables.setdefault(variable.name, variable) is not variable:
            raise ConfigurationError(
                f"another ContextVar called {variable.name!r} is carried already. "
                "Values travel by name, so give each its own."
            )

    def attach(self, message: Message) -> Message:
        """Return a copy of a message that is being sent, with the variables' present values."""
        # A callback or next step starts from the values in the ending job's message. The variables may not
        # hold them, because a job that is stuck past its time limit is ended from another thread.
        source = self._settling() or message
        values = dict(_carried_by(source))
        for name, variable in self._variables.items():
            if (value := variable.get(_UNSET)) is not _UNSET:
                values[name] = _dump(name, value)
        return (
            dataclasses.replace(message, options=message.options | {CARRIED: values}) if values else message
        )

    def before_process_message(self, broker: dramatiq.Broker, message: dramatiq.MessageProxy) -> None:
        if values := _carried_by(message):
            known = [
                (self._variables[name], value) for name, value in values.items() if name in self._variables
            ]
            vars(message)[_TOKENS] = [variable.set(_restore(value)) for variable, value in known]

    def after_process_message(
        self, broker: dramatiq.Broker, message: dramatiq.MessageProxy, **_: object
    ) -> None:
        for token in vars(message).pop(_TOKENS, ()):
            token.var.reset(token)

    after_skip_message = after_process_message


def _carried_by(message: Message | dramatiq.MessageProxy) -> Mapping[str, Any]:
    values = message.options.get(CARRIED)
    return values if isinstance(values, dict) else {}


def _dump(name: str, value: object) -> object:
    """Accept only immutable values that every encoder gives back unchanged."""
    if type(value) is UUID:
        return {"uuid": str(value)}
    if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    raise MessageError(
        f"the carried variable {name!r} holds a {type(value).__name__}, which cannot be sent. "
        "Give it a str, a finite number, a bool, a UUID or None."
    )


def _restore(value: Any) -> object:
    return UUID(value["uuid"]) if isinstance(value, dict) else value
