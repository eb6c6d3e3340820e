"""Formatting values, so that they read the same on a terminal, on a page and in JSON."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

# Control characters other than newline and tab, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


# Matches a command between backticks. A backtick inside shell quotes is part of a name, and does not end it.
_COMMAND = re.compile(r"""`((?:'[^']*'|"'"|[^`'])*)`""")
# A wait with no timeout is stored as due in a century, so we treat anything beyond this as never.
_NEVER = timedelta(days=50 * 365)


def printable(value: object) -> str:
    """Return the value as text, escaping any character that could drive a terminal or disguise the text."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def duration(span: float | timedelta | None) -> str:
    """Seconds in the unit that suits them: 4.2 ms, 94 s, 14 min, 3.5 h. None is a dash."""
    if span is None:
        return "-"
    seconds = max(span.total_seconds() if isinstance(span, timedelta) else span, 0)
    if seconds == 0:
        return "0 s"
    for unit, size, below in (("ms", 0.001, 0.9995), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < below:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 86_400)} days"


def never_comes(span: timedelta) -> bool:
    """Whether a job that is due after so long is better shown with no time at all."""
    return span > _NEVER


def ending_text(ending: str) -> str:
    """How an attempt or a step ended."""
    words = {"retry": "failed", "suspended": "suspended in a step", "rolled_back": "rolled back"}
    return words.get(ending, ending)


def split_commands(sentence: str) -> list[str]:
    """Split a sentence into prose and quoted commands, which alternate, starting with prose."""
    return _COMMAND.split(sentence)


def exact_duration(seconds: float) -> str:
    """Format a duration that someone chose, without rounding it: 10 h 30 min."""
    span = timedelta(seconds=seconds)
    hours, rest = divmod(span.seconds, 3600)
    parts = {"h": hours, "min": rest // 60, "s": rest % 60 + span.microseconds / 1e6}
    days = [counted(span.days, "day")] if span.days else []
    return " ".join(days + [f"{count:.8g} {unit}" for unit, count in parts.items() if count]) or "0 s"


def figure(value: float) -> str:
    """Format a number, with one decimal place if it is under 10."""
    return f"{value:.1f}".removesuffix(".0") if value < 10 else f"{value:,.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str], most: int = 3, last: str = "and") -> str:
    """'a, b and c', or 'a, b, c and 4 more'."""
    shown = [*words[:most], f"{len(words) - most:,} more"] if len(words) > most else words
    return f" {last} ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def either(words: Sequence[str], most: int = 5) -> str:
    """'a, b or c'."""
    return listed(words, most, "or")


def moment(time: datetime | None) -> str:
    return "-" if time is None else f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def clock_time(time: datetime, zone: str) -> str:
    """What a clock in that zone shows: Mon 2030-01-07 08:00 JST."""
    try:
        local = time.astimezone(ZoneInfo(zone))
    except ZoneInfoNotFoundError:  # The worker's host may know a zone that this one does not.
        local = time.astimezone(UTC)
    return f"{local:%a %Y-%m-%d %H:%M{':%S' if local.second else ''} %Z}"


def to_json(value: object, reword: Callable[[str], str], indent: int | None = 2) -> str:
    """Dataclasses become objects, times ISO 8601 in UTC, and spans seconds.

    `reword` is applied to our own advice, and never to a user's data.
    """
    return json.dumps(value, default=partial(_plain, reword=reword), indent=indent)


def _plain(value: object, reword: Callable[[str], str]) -> object:
    if is_dataclass(value):
        found = {field.name: getattr(value, field.name) for field in fields(value)}
        if found.get("fix"):
            found["fix"] = reword(found["fix"])
        if found.get("notes"):
            found["notes"] = list(map(reword, found["notes"]))
        return found
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    raise TypeError(f"{type(value).__name__} has no JSON form")
