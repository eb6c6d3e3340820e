"""Parses numbers and times from a URL or a form. An empty value is None, and a bad one gives a 400."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from flask import abort

from mainline_jobs.errors import OptionError

T = TypeVar("T", int, float, datetime)

EARLIEST, LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def bounded(
    fields: Mapping[str, str], name: str, parse: Callable[[str], T], least: T, most: T, expected: str
) -> T | None:
    if not (text := fields.get(name)):
        return None
    with suppress(ValueError, OverflowError):
        if least <= (value := parse(text)) <= most:
            return value
    abort(400, f"The value of `{name}` must be {expected}, not {text[:50]!r}.")


def moment(fields: Mapping[str, str], name: str) -> datetime | None:
    expected = "a time between 1970 and 9000, such as 2030-01-07T08:00:00Z"
    return bounded(fields, name, _in_utc, EARLIEST, LATEST, expected)


def _in_utc(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def whole_number(fields: Mapping[str, str], name: str, what: str) -> int:
    """Parse a typed whole number, which a browser may send as 5.0 or 1e3. The caller checks its range."""
    with suppress(ValueError):
        if (number := float(fields.get(name, ""))).is_integer():
            return int(number)
    raise OptionError(f"{what} is a whole number, not {fields.get(name, '')[:50]!r}.")
