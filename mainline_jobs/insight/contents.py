"""A message or a result, for showing. It is only ever parsed as JSON: an app's decoder could run code."""

import json
from dataclasses import dataclass
from typing import Any

from mainline_jobs.encoding import unwrap
from mainline_jobs.store.reading.jobs import Stored


@dataclass(frozen=True)
class Contents:
    value: Any = None
    problem: str | None = None  # Why there is no value.
    beginning: str | None = None  # The stored text, when there is no value.


def parse(stored: Stored) -> Contents:
    text = stored.text
    if len(text) < stored.size:
        problem = f"Only the beginning of {stored.size:,} characters. `show --json` prints them all."
        return Contents(problem=problem, beginning=text[:2000])
    try:
        # A NaN becomes its name, so that the value can be written as strict JSON again.
        return Contents(json.loads(unwrap(text), parse_constant=str))
    except (ValueError, RecursionError):
        return Contents(
            problem="Written by the app's own encoder, so shown as stored.", beginning=text[:2000]
        )


def call(message: Contents) -> tuple[list[Any], dict[str, Any], dict[str, Any]] | None:
    """A message's args, kwargs and options, if it has a message's shape."""
    match message.value:
        case {"args": list(args), "kwargs": dict(kwargs), "options": dict(options)}:
            return args, kwargs, options
    return None


def as_text(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def signature(text: str | None, width: int = 80) -> str:
    """A stored message's arguments on one short line."""
    parts = call(parse(Stored(text, len(text)))) if text else None
    if parts is None:
        return "…"
    args, kwargs, _ = parts
    line = ", ".join([*map(as_text, args), *(f"{name}={as_text(value)}" for name, value in kwargs.items())])
    return line if len(line) <= width else f"{line[: width - 1]}…"
