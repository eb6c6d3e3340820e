"""step.run: call a function and store what it returns, alone or in the caller's transaction."""

import inspect
import json
import threading
from asyncio import current_task
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from mainline_jobs.errors import MessageError, StepError
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.numbering import Tries, Try, parts_of
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncCallerConnection, CallerConnection
from mainline_jobs.store.connection import Row
from mainline_jobs.store.sending import Statement
from mainline_jobs.store.steps import StepKey, StepRecord
from mainline_jobs.typed.function import dump_returned, restore_returned
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

# The name of the step whose function is running in this context.
inside: ContextVar[str | None] = ContextVar("mainline_step", default=None)


class StepRun:
    """One call of step.run. `run` and `arun` are twins, line for line."""

    def __init__(
        self,
        journal: Journal,
        key: StepKey,
        fn: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self._journal = journal
        self._key = key
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._place: tuple[str, object]
        self._transaction: str | None = None
        self._numbered = False
        self._began = 0.0

    def run(self) -> Any:
        journal, name = self._journal, self._key.name
        self._place = (name, threading.get_ident())
        if self._place not in journal.tries and (stored := journal.stored(self._key)):
            return restore_returned(name, self._fn, stored)
        try:
            caller = journal.sender.writer.transactions.current()
            if stored := self._begin(caller.query(*self._beginning()) if caller else None):
                return restore_returned(name, self._fn, stored)
            token = inside.set(name)
            try:
                value = self._fn(*self._args, **self._kwargs)
            finally:
                inside.reset(token)
            try:
                if inspect.iscoroutine(value):
                    value.close()
                    raise StepError(f"step {name!r} was given an async function. Use `await step.arun(...)`.")
                record, value = self._record(value)
            except (MessageError, StepError):
                if caller and journal.may_fail_transaction():
                    with suppress(Exception):
                        caller.query(*steps.refuse(name))
                raise
            if caller:
                self._written(caller.query(*steps.record_one(record, in_transaction=True)), caller)
                return value
            return self._counted(journal.write(record), record, value)
        except Exception as error:
            self._failed(error)
            raise

    async def arun(self) -> Any:
        journal, name = self._journal, self._key.name
        self._place = (name, current_task())
        if not journal.loaded:
            await journal.database.in_thread(journal.load)
        if self._place not in journal.tries and (stored := journal.stored(self._key)):
            return restore_returned(name, self._fn, stored)
        try:
            query = await journal.sender.writer.transactions.acurrent()
            if stored := self._begin(await query(*self._beginning()) if query else None):
                return restore_returned(name, self._fn, stored)
            token = inside.set(name)
            try:
                value = self._fn(*self._args, **self._kwargs)
                if inspect.isawaitable(value):
                    value = await value
            finally:
                inside.reset(token)
            try:
                record, value = self._record(value)
            except MessageError:
                if query and journal.may_fail_transaction():
                    with suppress(Exception):
                        await query(*steps.refuse(name))
                raise
            if query:
                rows = await query(*steps.record_one(record, in_transaction=True))
                block = journal.sender.writer.transactions.block.get()
                self._written(rows, block.caller if block else None)
                return value
            return self._counted(
                await journal.database.in_thread(lambda: journal.write(record)), record, value
            )
        except Exception as error:
            self._failed(error)
            raise

    def _beginning(self) -> Statement:
        tries = self._journal.tries.get(self._place)
        return steps.begin(self._journal.fence, self._key.name, tries.latest if tries else None)

    def _begin(self, begun: list[Row] | None) -> str | None:
        """Settle which occurrence this is. Returns its value if it is stored."""
        self._numbered = True
        tries = self._journal.tries.get(self._place)
        if begun is not None:
            [(transaction, left)] = begun
            self._transaction = transaction
            if tries:
                tries.reconcile(
                    self._try().parts, transaction, None if left is None else set(json.loads(left))
                )
        if tries and (earlier := tries.repeated(self._try().parts, in_transaction=begun is not None)):
            self._journal.give_back(self._key)
            self._key = self._key._replace(occurrence=earlier)
        elif (found := self._journal.find(self._key)) is not None:
            return found.value
        self._began = perf_counter()
        return None

    def _record(self, value: object) -> tuple[StepRecord, Any]:
        """With the value as a later run will see it."""
        name, occurrence = self._key.name, self._key.occurrence
        text = dump_returned(name, self._fn, value)
        record = StepRecord(
            *self._journal.fence, name, occurrence, round(perf_counter() - self._began, 6), text
        )
        return record, restore_returned(name, self._fn, text)

    def _written(self, rows: list[Row], caller: CallerConnection | AsyncCallerConnection | None) -> None:
        [(_, transaction)] = rows
        if transaction != self._transaction:
            logger.warning(
                "Step %r was not stored in one transaction with its writes, so a crash could repeat them. "
                "Open a transaction around step.run, and do not commit inside its function.",
                self._key.name,
            )
        self._tries().written(self._try()._replace(driver=caller and caller.driver()))

    def _counted(self, stored: str, record: StepRecord, value: Any) -> Any:
        return value if stored is record.value else restore_returned(record.name, self._fn, stored)

    def _failed(self, error: Exception) -> None:
        self._journal.stop_if_fenced_out(error)
        if not self._numbered and self._tries().is_another_try(self._try().parts):
            self._journal.give_back(self._key)
        elif self._began or not self._journal.stored(self._key):
            self._tries().failed(self._try())

    def _tries(self) -> Tries:
        return self._journal.tries.setdefault(self._place, Tries(self._key.name))

    def _try(self) -> Try:
        parts = parts_of(self._fn, self._args, self._kwargs)
        return Try(self._key.occurrence, parts, self._transaction)
