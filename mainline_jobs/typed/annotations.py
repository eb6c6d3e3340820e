"""Finding the annotation that a function gives to one argument, or to its result."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

# An argument's position or keyword, or None for the result.
Place = int | str | None

_PLAIN = (Any, object, NoneType, ..., Union, UnionType, Collection, Iterable, Mapping, Sequence)


class TypeMismatch(Exception):
    """A value does not fit an annotation. The text follows the value's name, and never quotes the value."""


def annotation_at(fn: Callable[..., object], place: Place) -> Any:
    """Return the annotation, or Any. Raises NameError or the like for a string that cannot be evaluated."""
    if place is None and isinstance(fn, type):
        return fn
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return Any
    annotation = signature.return_annotation if place is None else _of_parameter(signature, place)
    if annotation is signature.empty:
        return Any
    # Only this annotation is evaluated, because another may name a class that only a type checker imports.
    alone = SimpleNamespace(__annotations__={"it": annotation})
    return get_type_hints(alone, _namespace(fn), include_extras=True)["it"]


def is_plain(annotation: Any) -> bool:
    """Whether the JSON encoder can write every value of this type."""
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return is_plain(args[0])
    native = isinstance(origin, type) and issubclass(origin, str | int | float | list | tuple | dict)
    return origin is Literal or ((native or origin in _PLAIN) and all(map(is_plain, args)))


def _of_parameter(signature: inspect.Signature, place: int | str) -> Any:
    for n, one in enumerate(signature.parameters.values()):
        if isinstance(place, int):
            if one.kind is one.VAR_POSITIONAL or (n == place and one.kind < one.VAR_POSITIONAL):
                return one.annotation
        elif one.kind is one.VAR_KEYWORD or (
            one.name == place and one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
        ):
            return one.annotation
    return signature.empty


def _namespace(fn: Callable[..., object]) -> dict[str, Any]:
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__globals__", None) or vars(sys.modules[fn.__module__])
