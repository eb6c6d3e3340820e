"""Helpers that let every job start from the context variables that the worker booted with."""

import decimal
from contextvars import Context, ContextVar, copy_context
from typing import Any


def _decimal_variable() -> ContextVar[Any]:
    """Find the context variable of `decimal`'s settings. It cannot be imported, but `getcontext` sets it."""
    empty = Context()
    empty.run(decimal.getcontext)
    [variable] = empty
    return variable


DECIMAL = _decimal_variable()


def inherit(boot: Context) -> None:
    """Copy the variables of `boot` into the current thread, except those that the thread has set itself."""
    own = copy_context()
    for variable, value in boot.items():
        if variable not in own:
            variable.set(value.copy() if variable is DECIMAL else value)


def separate_decimal(context: Context) -> None:
    """Give `context` its own `decimal` settings. They are mutable, so a copied context would share them."""
    context.run(decimal.setcontext, context[DECIMAL].copy())
