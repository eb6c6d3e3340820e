"""Decoding a stored message or result for display.

We read plain JSON ourselves. An app's decoder could run code, so only `show --app` uses it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mainline_jobs.batch import as_one_message
from mainline_jobs.encoding import is_batch, sends_in, unwrap
from mainline_jobs.masking import Mask, NoMask
from mainline_jobs.masking.decoding import decoded
from mainline_jobs.model import MAX_DEPTH

_SHOWN = 100_000  # The most characters that we show of a message or a result.
_BEGINNING = 2000
_NOT_JSON = object()

Parse = Callable[[str], object]


@dataclass(frozen=True)
class Contents:
    """A value to display, or the reason why we cannot display it."""

    value: Any = None
    problem: str | None = None  # Why there is no value.
    beginning: str | None = None  # The start of its text, when there is no value.


@dataclass(frozen=True)
class Call:
    """A message's arguments and options."""

    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    def __str__(self) -> str:
        named = (f"{name}={as_text(value)}" for name, value in self.kwargs.items())
        return ", ".join([*map(as_text, self.args), *named])


class MaskedMessage:
    """A decoded message, with the mask that hides its job's secrets. With no `mask`, secrets are revealed."""

    def __init__(
        self, stored: str | None, parse: Parse, mask: Mask | None = None, *, steps_read: bool = True
    ) -> None:
        self._stored = stored or ""
        self._parse = parse
        self._revealed = mask is None
        self.mask = mask or NoMask(parse(self._stored))
        self.steps_read = steps_read  # Whether the mask has seen every one of the job's own steps.

    @property
    def call(self) -> Call | None:
        match self.mask.message:
            case {"args": list(args), "kwargs": dict(kwargs), "options": dict(options)}:
                return Call(args, kwargs, options)
        return None

    def message(self, whole: bool) -> Contents:
        found = self._contents(self._stored, self.mask.message, whole)
        if found.problem is None and self.call is None:
            return Contents(problem="Not a Dramatiq message.", beginning=as_text(found.value)[:_BEGINNING])
        return found

    def result(self, stored: str, whole: bool) -> Contents:
        value = self._parse(stored)
        return self._contents(stored, value if value is _NOT_JSON else self.mask.result(value), whole)

    def step_value(self, sort: str, name: str, stored: str) -> Contents:
        value = self._parse(stored)
        if value is not _NOT_JSON:
            value = self.mask.step(name, value)
        match value:
            case [str(signal), payload] if sort == "wait_for_any":
                value = [signal, self.mask.step(signal, payload)]
        return self._contents(stored, value, True)

    def _contents(self, stored: str, value: object, whole: bool) -> Contents:
        if value is _NOT_JSON and self._revealed:
            problem = "Written by the app's own encoder, so shown as stored."
            return Contents(problem=problem, beginning=stored[:_BEGINNING])
        if value is _NOT_JSON:
            problem = "Written by the app's own encoder. `show --app MODULE` decodes it."
            return Contents(problem=problem, beginning="")
        if len(stored) > _SHOWN and not whole:
            problem = f"Only the beginning of {len(stored):,} characters. `show --json` prints them all."
            return Contents(problem=problem, beginning=as_text(value)[:_BEGINNING])
        return Contents(value)


def parse_with_app(stored: str) -> object:
    """Decode with the app's decoder, or else as JSON, which a signal's payload always is."""
    try:
        return decoded(stored)
    except Exception:
        return parse(stored)


def parse(stored: str) -> object:
    """Decode JSON, or return `_NOT_JSON`."""
    try:
        value = as_one_message(list(map(_loads, sends_in(stored)))) if is_batch(stored) else _loads(stored)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return _NOT_JSON
    # Masking would overflow the stack on a very deep value. Only other producers can store one.
    return _NOT_JSON if _deeper_than(value, MAX_DEPTH + 10) else value


def _loads(stored: str) -> Any:
    # A NaN becomes its name, so that the value can be written as strict JSON again.
    return json.loads(unwrap(stored), parse_constant=str)


def _deeper_than(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        containers = (
            one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)
        )
        if not (level := [part for container in containers for part in container]):  # type: ignore[attr-defined]
            return False
    return True


def as_text(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)
