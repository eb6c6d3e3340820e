"""Reading what the app's own encoder has stored. Only a process that has loaded the app may."""

from dataclasses import fields, is_dataclass

from mainline_jobs import encoding
from mainline_jobs.model import MAX_DEPTH


def decoded(stored: str) -> object:
    """As the plain data that a mask can walk. It raises whatever the decoder does."""
    return _plain(encoding.decode(stored), MAX_DEPTH + 10)


def _plain(value: object, depth: int) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if depth == 0:
        return "…"
    if isinstance(value, dict):
        return {str(name): _plain(part, depth - 1) for name, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(part, depth - 1) for part in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value - value == 0:  # Strict JSON has no NaN or infinity.
        return value
    # An object's own text would show the attributes whose names say that they are secret.
    if is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in fields(value)}, depth)
    return _plain(vars(value), depth) if getattr(value, "__dict__", None) else str(value)
