"""Makes an exception safe to test, print and inspect.

Dramatiq's middleware, `logging` and `traceback` all assume that an exception is truthy, and that `str`,
`isinstance` and `getattr` do not raise on it. An exception that breaks this would lose its job's retry or its
`on_failure`, so the chain repairs it once, as it leaves the job.
"""

from contextlib import suppress
from typing import Any

from .errors import Panic, summary

# Python's own descriptors, which read and write these whatever the exception's class has overridden.
_LINKS = [vars(BaseException)[name] for name in ("__cause__", "__context__")]
_MEMBERS = vars(BaseExceptionGroup)["exceptions"]
_CLASS = vars(object)["__class__"]
_TRACEBACK = vars(BaseException)["__traceback__"]


def tame(error: BaseException) -> BaseException:
    """Repair an exception that is falsy, or whose `__str__`, `__repr__` or `__getattr__` raises.

    The chain does this to whatever a job raises, before any middleware sees it. A faulty exception, or a
    faulty cause of it, becomes an instance of a safe subclass with the same name.

    Args:
        error: Any exception. A well-behaved one is left as it is.

    Returns:
        The same exception, or a `Panic` that names it if its class cannot be subclassed.
    """
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if not _is_safe(each):
            with suppress(BaseException):
                _repair(each)
            if not _is_safe(each):
                panic = Panic(summary(error)).with_traceback(_TRACEBACK.__get__(error))
                panic.__suppress_context__ = True
                return panic
        pending += [linked for link in _LINKS if (linked := link.__get__(each)) is not None]
        if issubclass(type(each), BaseExceptionGroup):
            pending += _MEMBERS.__get__(each)
    return error


def _is_safe(error: BaseException) -> bool:
    try:
        str(error), repr(error), error.__class__, error.__traceback__, error.__cause__
        getattr(error, "an_attribute_that_no_error_has", None)
        repr(getattr(error, "__notes__", None))
        return bool(error)
    except BaseException:
        return False


def _repair(error: BaseException) -> None:
    """Change the error's class to a safe subclass of the same name, which `except` still matches."""
    original: Any = type(error)
    if original.__module__ == "builtins":  # Its class cannot change, and only its contents can be at fault.
        error.args = tuple(_printed(str, argument) for argument in error.args)
        vars(error).pop("__notes__", None)
        return

    def lookup(self: BaseException, name: str) -> object:
        if name == "__class__":
            return type(self)
        try:
            return BaseException.__getattribute__(self, name)
        except BaseException:
            raise AttributeError(name) from None

    def fall_back(self: BaseException, name: str) -> object:
        try:
            return original.__getattr__(self, name)
        except BaseException:
            raise AttributeError(name) from None

    namespace = {
        "__slots__": (),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__bool__": lambda self: True,
        "__str__": lambda self: _printed(original.__str__, self),
        "__repr__": lambda self: _printed(original.__repr__, self),
        "__getattribute__": lookup,
        "__getattr__": fall_back,
    }
    _CLASS.__set__(error, type(original)(original.__name__, (original,), namespace))


def _printed(render: Any, value: object) -> str:
    try:
        return str.__str__(render(value))
    except BaseException:
        return "(its __str__ failed)"
