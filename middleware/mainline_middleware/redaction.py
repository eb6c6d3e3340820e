"""Keeps the running job's secrets out of log records and spans.

Only the broker knows what is secret. A broker that supports masking gives its messages a method `mask(text)`.
"""

import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The current job. `job.current` is the same variable with a precise type. It is defined here because
# importing `job` would be circular.
running: ContextVar[Any] = ContextVar("mainline_job", default=None)

_LONGEST_TEXT, _MOST_ERRORS = 20_000, 100


def _mask() -> Callable[[str], str] | None:
    return None if (job := running.get()) is None else getattr(job.message, "mask", None)


def redacted(text: str) -> str:
    return mask(text) if (mask := _mask()) else text


def redacted_error(error: BaseException) -> BaseException:
    """The error itself, unless it or one that led to it quotes a secret.

    A log's handlers format an error for themselves, so they are then given a copy of the whole chain, with
    the same names and frames and with masked texts.
    """
    if (mask := _mask()) is None:
        return error
    chain = _chain(error)
    texts = [text for one in chain for text in (*traceback.format_exception_only(one), repr(one))]
    if len(chain) < _MOST_ERRORS and all(mask(text) == text for text in texts):
        return error
    copies: dict[int, BaseException] = {}

    def copy(one: BaseException) -> BaseException:
        if id(one) not in copies:
            names = {"__module__": type(one).__module__, "__qualname__": type(one).__qualname__}
            if isinstance(one, BaseExceptionGroup):
                arguments: tuple[object, ...] = (mask(one.message), list(map(copy, one.exceptions)))
            else:
                arguments = (mask(str(one)[:_LONGEST_TEXT]),)
            base = ExceptionGroup if isinstance(one, BaseExceptionGroup) else Exception
            made: BaseException = type(type(one).__name__, (base,), names)(*arguments)
            for note in getattr(one, "__notes__", ()):
                made.add_note(mask(str(note)))
            copies[id(one)] = made.with_traceback(one.__traceback__)
        return copies[id(one)]

    for one in chain:
        made = copy(one)
        made.__cause__ = None if one.__cause__ is None else copy(one.__cause__)
        made.__context__ = None if one.__context__ is None else copy(one.__context__)
        made.__suppress_context__ = one.__suppress_context__
    return copy(error)


def _chain(error: BaseException) -> list[BaseException]:
    found, seen = [error], {id(error)}
    for one in found:
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        for linked in (one.__cause__, one.__context__, *members):
            if linked is not None and id(linked) not in seen and len(found) < _MOST_ERRORS:
                seen.add(id(linked))
                found.append(linked)
    return found
