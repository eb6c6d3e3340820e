"""Storing a step's error as text, and rebuilding it in a later run.

The class is found by name among those already loaded: nothing is imported or unpickled, and no `__init__`
runs. Reading an attribute that could not be stored raises StepError, so a replay never sees a different
value.
"""

import base64
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType
from typing import Any, NoReturn
from uuid import UUID

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError

# The most characters of an error's text, and of each attribute.
_LARGEST = 100_000
_DEEPEST = 20
# The types other than JSON's that are stored, each with how to write it as text and read it again.
_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], object]]] = {
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    float: (repr, float),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    timedelta: (
        lambda span: str(span // timedelta.resolution),
        lambda text: int(text) * timedelta.resolution,
    ),
}
_FROM_TEXT = {cls.__name__: read for cls, (_, read) in _AS_TEXT.items()}
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}

# Given a description of something that could not be stored, it raises StepError.
Refuse = Callable[[str], NoReturn]


class _Unstorable(Exception):
    pass


def dump(error: BaseException) -> str:
    try:
        return encoding.encode_value("", "", _dump_error(error, 0))
    except MessageError:
        return encoding.encode(_dump_error(error, _DEEPEST))


def rebuild(text: str, refuse: Refuse) -> BaseException:
    def guard(what: str) -> NoReturn:
        if rebuilt is None:  # The read comes from the rebuilding itself, and not from the job.
            raise _Unstorable(what)
        refuse(what)

    rebuilt = None
    try:
        rebuilt = _rebuild_error(encoding.decode(text), guard)
    except _Unstorable as error:
        refuse(str(error))
    return rebuilt


def _dump_error(error: BaseException, depth: int) -> dict[str, Any]:
    stored, lost = {}, []
    for name, value in _attributes(error).items():
        try:
            stored[name] = _dump(value, depth + 1, [_LARGEST])
        except _Unstorable:
            lost.append(name)
    text = shown = ""
    with suppress(Exception):
        text, shown = str(error)[:_LARGEST], repr(error)[:_LARGEST]
    classes = [_name_of(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    return {"classes": classes, "text": text, "repr": shown, "attributes": stored, "lost": lost}


def _attributes(error: BaseException) -> dict[str, object]:
    """The error's attributes, including those that C classes keep outside `__dict__`, such as `errno`."""
    names = [
        name
        for cls in type(error).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType | GetSetDescriptorType) and not name.startswith("__")
    ]
    found = dict(vars(error))
    for name in [*names, "__cause__"]:
        with suppress(Exception):
            found[name] = getattr(error, name)
    return found


def _dump(value: Any, depth: int, room: list[int]) -> Any:
    cls = type(value)
    room[0] -= len(value) + 1 if cls in (str, bytes) else 4
    if room[0] < 0 or depth > _DEEPEST:
        raise _Unstorable
    if value is None or cls in (str, int, bool):
        return value
    if cls in _AS_TEXT:
        return [cls.__name__, _AS_TEXT[cls][0](value)]
    if cls in _COLLECTIONS.values():
        return [cls.__name__, [_dump(item, depth + 1, room) for item in value]]
    if cls is dict:
        return ["dict", [_dump(pair, depth + 1, room) for pair in value.items()]]
    if isinstance(value, Enum):
        return ["enum", [_name_of(cls), _dump(value.value, depth + 1, room)]]
    if isinstance(value, BaseException):
        # An error counts as four levels, since errors may refer to each other.
        return ["error", _dump_error(value, depth + 4)]
    raise _Unstorable


def _restore(plain: Any, refuse: Refuse) -> Any:
    if not isinstance(plain, list):
        return plain
    tag, content = plain
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](content)
    if tag == "error":
        return _rebuild_error(content, refuse)
    if tag == "enum":
        cls = _loaded_class(content[0], Enum)
        if cls is None:
            raise _Unstorable
        return cls(_restore(content[1], refuse))
    return _COLLECTIONS.get(tag, dict)(_restore(item, refuse) for item in content)


def _rebuild_error(plain: dict[str, Any], refuse: Refuse) -> BaseException:
    attributes, lost = {}, list(plain["lost"])
    for name, value in plain["attributes"].items():
        try:
            attributes[name] = _restore(value, refuse)
        except (_Unstorable, ValueError):
            lost.append(name)
    # A class that only the step's function imports is not loaded in a replay. The job can then only be
    # catching a base class, so use the nearest one that is loaded.
    cls = next(filter(None, (_loaded_class(name, BaseException) for name in plain["classes"])))
    if not lost and _name_of(cls) == plain["classes"][0]:
        with suppress(Exception):
            error = _instance(cls, attributes)
            for name, value in attributes.items():
                if getattr(error, name, ...) is not value:
                    setattr(error, name, value)
            if str(error) == plain["text"] and not _methods_in_c(cls):
                return error
    try:
        return _stand_in(cls, plain, attributes, lost, refuse)
    except TypeError:
        refuse(f"a {cls.__name__}")


def _stand_in(
    cls: type, plain: dict[str, Any], attributes: dict[str, Any], lost: list[str], refuse: Refuse
) -> BaseException:
    """Make the error from a new subclass of the same name, whose lost attributes raise when read."""
    module, name = plain["classes"][0]
    text, cause = plain["text"], attributes.pop("__cause__", None)

    def guard(attribute: str) -> property:
        return property(lambda _: refuse(f"the attribute {attribute!r} of a {name}"))

    def missing(error: BaseException, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return guard(attribute).__get__(error) if lost else getattr(cls, "__getattr__")(error, attribute)  # noqa: B009

    namespace = {
        **dict.fromkeys(attributes),  # These hide any read-only attribute of the same name.
        **{
            attribute: guard(attribute) for attribute in [*lost, *_methods_in_c(cls)] if attribute[:2] != "__"
        },
        "__module__": module,
        "__qualname__": name,
        "__str__": lambda _: text,
        "__repr__": lambda _: plain["repr"],
    }
    if hasattr(cls, "__getattr__"):  # It may pass the question on to something that was lost.
        namespace["__getattr__"] = missing
    error = _instance(type(name.rpartition(".")[2], (cls,), namespace), attributes)
    vars(error).update(attributes)
    error.__cause__ = cause
    return error


def _instance(cls: Any, attributes: dict[str, Any]) -> BaseException:
    """Create an instance without `__init__`.

    A class written in C may check the arguments of `__new__`, so several are tried. The last suits pydantic.
    """
    shapes: list[tuple[object, ...]] = (
        [(attributes.get("message"), attributes.get("exceptions"))] if "exceptions" in attributes else []
    )
    for arguments in [*shapes, (), attributes.get("args", ()), ("", [])]:
        with suppress(TypeError, ValueError):
            made: BaseException = cls.__new__(cls, *arguments)
            return made
    raise TypeError(cls)


def _methods_in_c(cls: type) -> list[str]:
    """Methods that read what no attribute shows, such as the `errors` of pydantic's ValidationError."""
    return [
        name
        for base in cls.__mro__
        if base.__module__ != "builtins"
        for name, member in vars(base).items()
        if isinstance(member, MethodDescriptorType) and not name.startswith("__")
    ]


def _name_of(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _loaded_class(name: list[str], base: type) -> Any:
    module, qualified = name
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # The class may have been made inside a function, as botocore's are. If several have this name, the latest
    # is this run's.
    found, pending = None, [base]
    for cls in pending:
        pending += type.__subclasses__(cls)
        if _name_of(cls) == name and not any(_name_of(parent) == name for parent in cls.__bases__):
            found = cls
    return found
