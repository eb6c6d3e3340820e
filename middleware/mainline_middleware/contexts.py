"""What it takes for every job to start from the context variables that the worker booted with."""

import decimal
from contextvars import Context, ContextVar, copy_context
from typing import Any


def _decimal_variable() -> ContextVar[Any]:
    """The variable that holds the decimal settings has no name to import, but `getcontext` sets it."""
    empty = Context()
    empty.run(decimal.getcontext)
    [variable] = empty
    return variable


DECIMAL = _decimal_variable()


def inherit(boot: Context) -> None:
    """Give a new thread, which starts with no variables, those of `boot` that it has not set itself."""
    own = copy_context()
    for variable, value in boot.items():
        if variable not in own:
            variable.set(value.copy() if variable is DECIMAL else value)


def separate_decimal(context: Context) -> None:
    """The decimal settings are changed in place, so a copy of a context needs a copy of them too."""
    context.run(decimal.setcontext, context[DECIMAL].copy())
