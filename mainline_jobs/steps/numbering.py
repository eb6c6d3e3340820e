"""Which occurrence of its name a step is.

Each call takes the next number, whether it succeeds or not, so that a loop which passes over a failure gives
its items the same numbers in every run. But a job that tries the same call again, after it failed or was
rolled back, must store it under the first number: that is where the next run will look.

A commit whose connection broke may have succeeded unknown to the job, so an equal call after it could be a
second try or the next item. The job then runs again from the top, where that commit does not fail, and so
shows which.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple

from mainline_jobs.errors import StepError
from mainline_jobs.store.callers import is_intact
from mainline_middleware import Suspend

# How many of a name's failed calls are remembered, since each keeps its arguments in memory.
_REMEMBERED = 1000


class Try(NamedTuple):
    occurrence: int
    parts: Sequence[object]  # Its function and arguments.
    transaction: str | None = None
    driver: object = None  # That transaction's connection.


class Tries:
    """The calls of one name, in this run, that are not known to be stored."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._undone: list[Try] = []
        self._uncommitted: list[Try] = []
        self._lost_count = False

    def failed(self, one: Try) -> None:
        self._undone = sorted([*self._undone, one], key=lambda one: one.occurrence)[-_REMEMBERED:]

    def is_another_try(self, parts: Sequence[object]) -> bool:
        """For a call that failed before it could be numbered. If so, it must not use up a number."""
        if self._in_doubt(parts):
            self._lost_count = True
            return True
        return any(_same(one.parts, parts) for one in self._undone)

    def _in_doubt(self, parts: Sequence[object]) -> bool:
        return (
            bool(self._uncommitted)
            and not is_intact(self._uncommitted[-1].driver)
            and any(_same(one.parts, parts) is not False for one in self._uncommitted)
        )

    def written(self, one: Try) -> None:
        self._uncommitted.append(one)

    @property
    def latest(self) -> int | None:
        """The last occurrence that was written in a transaction. A rollback takes it with any before it."""
        return self._uncommitted[-1].occurrence if self._uncommitted else None

    def reconcile(self, parts: Sequence[object], transaction: str, left_by_rollback: set[int] | None) -> None:
        while left_by_rollback is not None and self._uncommitted and self.latest not in left_by_rollback:
            self._undone.append(self._uncommitted.pop())
        self._undone.sort(key=lambda one: one.occurrence)
        committed = self._uncommitted and self._uncommitted[-1].transaction != transaction
        if self._lost_count or (committed and self._in_doubt(parts)):
            raise Suspend(timedelta(0))
        if committed:
            self._uncommitted.clear()

    def repeated(self, parts: Sequence[object], *, in_transaction: bool) -> int | None:
        """The occurrence of the undone call that this one repeats, if any."""
        verdicts = []
        for place, one in enumerate(self._undone):
            if same := _same(one.parts, parts):
                return self._undone.pop(place).occurrence
            verdicts.append(same)
        if in_transaction and None in verdicts:
            raise StepError(
                f"step {self._name!r} failed or was rolled back, and is now called with other objects, so it "
                "may be a second try or the next item. Pass values that compare equal, such as ids."
            )
        return None


def parts_of(fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """What tells one call from another. A lambda is a new object each time, so it is taken apart."""
    parts = [*args, *kwargs, *kwargs.values()]
    if isinstance(fn, partial):
        return parts + parts_of(fn.func, fn.args, fn.keywords)
    if isinstance(fn, MethodType):
        return [*parts, fn.__func__, fn.__self__]
    if not isinstance(fn, FunctionType):
        return [*parts, fn]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            parts.append(cell.cell_contents)
    return [*parts, fn.__code__, *(fn.__defaults__ or ())]


def _same(these: Sequence[object], those: Sequence[object]) -> bool | None:
    """None if they differ only in objects that cannot be compared."""
    if len(these) != len(those):
        return False
    verdict: bool | None = True
    for this, that in zip(these, those, strict=True):
        # A second try often has a new connection, session or cursor.
        if this is that or (type(this) is type(that) and _is_connection(this)):
            continue
        try:
            if type(this) is type(that) and type(this).__eq__ is object.__eq__:
                verdict = None
            elif this != that:
                return False
        except Exception:
            verdict = None
    return verdict


def _is_connection(thing: object) -> bool:
    return any(hasattr(type(thing), name) for name in ("cursor", "fetchone", "get_bind", "exec_driver_sql"))
