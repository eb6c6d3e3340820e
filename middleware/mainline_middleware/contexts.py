"""Every job starts from the context variables that the worker booted with, and leaves them as they were."""

import decimal
from contextvars import Context, ContextVar, copy_context
from typing import Any


def _decimal_variable() -> ContextVar[Any]:
    """The variable that holds the decimal settings has no name to import, but `getcontext` sets it."""
    empty = Context()
    empty.run(decimal.getcontext)
    [variable] = empty
    return variable


_DECIMAL = _decimal_variable()


def inherit(boot: Context) -> None:
    """Give a new thread, which starts with no variables, those of `boot` that it has not set itself."""
    own = copy_context()
    for variable, value in boot.items():
        if variable not in own:
            variable.set(value.copy() if variable is _DECIMAL else value)


def context_for_job() -> Context:
    context = copy_context()
    if _DECIMAL in context:  # Its value is changed in place, so it needs a copy of its own.
        context.run(decimal.setcontext, context[_DECIMAL].copy())
    return context
