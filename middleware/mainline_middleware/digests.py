"""A short digest of data, which is the same for equal data in any process.

A database row is known by its id, whatever else about it has changed.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zlib import crc32

import dramatiq

_SMALL = frozenset((int, bool, float, type(None)))
_VALUES = (int, float, Decimal, UUID, date, time, timedelta, PurePath)
# A large value may be digested for every step, so only this many of its items and characters are read.
_MOST_ITEMS = 200
_MOST_CHARACTERS = 2000


def digest_of(value: object) -> str:
    """Empty for what is not data, such as a connection."""
    text = repr(value) if type(value) in _SMALL else description_of(value)
    return text and f"{crc32(text.encode(errors='replace')):x}"


def description_of(value: object) -> str:
    """The text from which a value's digest is made."""
    try:
        return _describe(value, [_MOST_ITEMS])
    except Exception:  # Such as a dict that another thread is changing.
        return ""


def _describe(value: Any, room: list[int]) -> str:
    """The same text for equal data in any process. `room` has how many more items may be read."""
    room[0] -= 1
    # The commonest types come first, since a call describes each of its messages in every run.
    if type(value) in _SMALL:
        return str(value)
    if isinstance(value, dramatiq.Message):  # Each run gives it a new id, and a deploy may rename its kind.
        return f"({_describe_each(value.args, room)} {_describe(value.kwargs, room) if value.kwargs else ''})"
    if type(value) in (tuple, list):
        return f"[{len(value)} {_describe_each(value, room)}]"
    if isinstance(value, Enum):
        return _describe(value.value, room)
    if isinstance(value, str | bytes):
        half = _MOST_CHARACTERS // 2
        return repr(value if len(value) <= _MOST_CHARACTERS else (len(value), value[:half], value[-half:]))
    if isinstance(value, _VALUES):
        return str(value)
    if (id := id_of(value)) is not None:
        return _describe(id, room)
    if isinstance(value, Sequence) or type(value).__name__ == "Record":  # asyncpg's row.
        return f"[{len(value)} {_describe_each(value, room)}]"
    if isinstance(value, Mapping | Set):
        if len(value) > room[0]:
            return f"{{{len(value)}}}"
        items = value.items() if isinstance(value, Mapping) else zip(value, value, strict=True)
        # Sorted first, so that the same ones are left out whatever their order.
        named = sorted(((_describe(key, [10]), item) for key, item in items), key=lambda pair: pair[0])
        return f"{{{_describe_each(named, room)}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return _describe_each([getattr(value, name, None) for name in compared], room)
    if hasattr(type(value), "__pydantic_fields__"):
        return _describe_each([vars(value).get(name) for name in type(value).__pydantic_fields__], room)
    # Any other object is data if it has only public attributes that are data. A client has more than that.
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    names = [name for name in names if name not in ("__weakref__", "__dict__")]
    if callable(value) or len(names) > room[0] or any(str(name).startswith("_") for name in names):
        return ""
    texts = [_describe(getattr(value, name, None), room) for name in sorted(names)]
    return ",".join(texts) if all(texts) else ""


def _describe_each(values: Iterable[object], room: list[int]) -> str:
    texts = []
    for value in values:
        if room[0] <= 0:
            break
        texts.append(_describe(value, room))
    return ",".join(texts)


def id_of(value: Any) -> object:
    """The key of a Django or SQLAlchemy row, or any record's `id`. It never causes a query."""
    if isinstance(value, Mapping) or type(value).__name__ == "Record":
        return value.get("id") if isinstance(value, dict) or len(value) < _MOST_ITEMS else None
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, type) or not isinstance(attributes, dict):
        return None
    if state := attributes.get("_sa_instance_state"):
        return state.identity
    if "_state" in attributes and hasattr(type(value), "pk"):
        return value.pk
    fields = (
        *getattr(type(value), "__slots__", ()),
        *(getattr(value, "_fields", ()) if isinstance(value, Sequence) else ()),
    )
    return getattr(value, "id", None) if "id" in fields else attributes.get("id")
