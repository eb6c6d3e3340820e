"""The names that a program uses. They tell a `world`, which is the oracle or a trial's run, what it does."""

import asyncio
import sys
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from psycopg.errors import SerializationFailure

HOUR = timedelta(hours=1)
ATTEMPTS = 3
_METHODS = ("run", "sleep", "wait_for", "wait_for_any", "wait_for_event", "call")


class Call(NamedTuple):
    """A step's identity, which owes nothing to its name or arguments."""

    line: int
    nth: int

    def __repr__(self):
        return f"line {self.line}" + (f" (pass {self.nth + 1})" if self.nth else "")


current_call = ContextVar("current_call")


class Mistake(Exception):
    """Raised by a program's own code."""


class Declined(Exception):
    def __init__(self, *, code, detail):
        super().__init__(f"declined with {code}")
        self.code, self.detail = code, detail
        self.response = object()  # It cannot be stored.


class OutOfStock(LookupError):
    def __str__(self):
        return f"no {self.args[0]} left"


class Gateway:
    class Busy(Exception):
        pass


def _error(sort, call):
    if sort is Declined:
        return Declined(code=call.line, detail={"pass": [call.nth, None]})
    return sort(104, f"reset at {call}") if sort is ConnectionResetError else sort(f"item {call}")


def describe(thing):
    """All that a program can learn of a value or an error, but for texts that the product words."""
    if isinstance(thing, list | tuple):
        return [describe(item) for item in thing]
    if isinstance(thing, BaseExceptionGroup):
        return ["group", *describe(thing.exceptions)]
    if not isinstance(thing, BaseException):
        return thing
    facts = [type(thing).__qualname__]
    if isinstance(thing, Declined | LookupError | Gateway.Busy | ConnectionResetError):
        facts += [repr(thing.args), str(thing)]
    return facts + [getattr(thing, name) for name in _ATTRIBUTES.get(facts[0], ())]


_ATTRIBUTES = {
    "Declined": ("code", "detail"),
    "ConnectionResetError": ("errno", "strerror"),
    "ResultFailure": ("orig_exc_type",),
}


class _Steps:
    """The step API of `world`, which is told when each step is reached and how it ends."""

    def __init__(self, world, number, api):
        self._world, self._number, self._api = world, number, api

    def with_options(self, **options):
        return _Steps(self._world, self._number, self._api.with_options(**options))

    def __getattr__(self, name):
        return partial(self._blocking if name in _METHODS else self._awaited, getattr(self._api, name))

    def _blocking(self, method, /, *args, **kwargs):
        with self._watching(self._number()) as values:
            values.append(method(*args, **kwargs))
        return describe(values[0])

    def _awaited(self, method, /, *args, **kwargs):
        async def step(call, awaitable):
            with self._watching(call) as values:
                values.append(await awaitable)
            return describe(values[0])

        return step(self._number(), method(*args, **kwargs))

    @contextmanager
    def _watching(self, call):
        token, values = current_call.set(call), []
        try:
            self._world.reached(call)
            yield values
        except BaseException as error:
            self._world.raised(call, error)
            raise
        else:
            self._world.returned(call, describe(values[0]))
        finally:
            current_call.reset(token)


async def dawdle(turns):
    """Code that is not a step, and lets the other tasks run."""
    for _ in range(turns):
        await asyncio.sleep(0)


@asynccontextmanager
async def started(*coroutines):
    """Tasks that do not outlive the block."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def load(program, world):
    """The program's function, for one run in `world`."""
    passes, transactions = Counter(), world.transactions

    def number(what="step"):
        line = sys._getframe(2).f_lineno
        passes[what, line] += 1
        return Call(line, passes[what, line] - 1)

    def outcome(call, inputs, fails, times):
        """A step fails until it has been tried so many `times`, by a loop, an attempt or its own retries."""
        if world.perform(call) + call.nth < times:
            raise _error(fails, call)
        return (f"{call} of {inputs}", {"line": call.line}, None, [call.nth, *inputs], 0)[call.line % 5]

    def work(*inputs, fails=None, times=0):
        world.start(call := current_call.get())
        transactions.write(call)
        return outcome(call, inputs, fails, times)

    async def awork(*inputs, fails=None, times=0):
        world.start(call := current_call.get())
        await world.gate(call)
        await transactions.awrite(call)
        return outcome(call, inputs, fails, times)

    def return_unstorable():
        world.start(call := current_call.get())
        world.perform(call)
        return object()

    def transaction(**how):
        return (transactions.atransaction if program.is_async else transactions.transaction)(number(), **how)

    def read_response(error):
        if isinstance(error, Declined):
            world.read_unstorable(lambda: error.response)

    names = {
        "step": _Steps(world, number, world.api),
        "work": awork if program.is_async else work,
        "hang": world.ahang if program.is_async else world.hang,
        "commit_inside": transactions.acommit_inside if program.is_async else transactions.commit_inside,
        "savepoint": transactions.asavepoint if program.is_async else transactions.savepoint,
        "transaction": transaction,
        "return_unstorable": return_unstorable,
        "read_response": read_response,
        "children": lambda succeed, hours: world.children(number("children"), succeed, hours),
        "event": world.event,
        "Cancelled": world.Cancelled,
        "ResultFailure": world.ResultFailure,
    }
    exec(program.code, names := _CONSTANTS | names)
    return names["job"]


_CONSTANTS = {
    "__name__": "program",
    "asyncio": asyncio,
    "hours": lambda count: count * HOUR,
    "once": lambda retries, error: retries < 1,
    "HOURLY": {"min_backoff": HOUR, "max_backoff": HOUR},
    "MOMENT": timedelta(milliseconds=5),
} | {
    thing.__name__: thing
    for thing in (
        *(asynccontextmanager, contextmanager, suppress, dawdle, describe, started),
        *(Declined, Gateway, Mistake, OutOfStock, SerializationFailure),
    )
}
