"""A run's transactions, on real connections that stay open as a pool's do."""

from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import psycopg
from psycopg import waiting
from psycopg.errors import SerializationFailure

from mainline_jobs.errors import StepError
from tests.steps.programs.library import current_call

# The connection, and the calls that have run and returned in its transaction.
_current = ContextVar("transaction", default=(None, None))


class PromptConnection(psycopg.AsyncConnection):
    """It blocks the loop for each reply, so that the speed of the server decides no race between tasks."""

    async def wait(self, generator, interval=0.1):
        return waiting.wait(generator, self.pgconn.socket, interval=interval)


class Transactions:
    def __init__(self, run):
        self.run = run
        self.unwound = set()  # The calls that were rolled back because the run was suspended.

    @property
    def connection(self):
        return _current.get()[0]

    @property
    def uncommitted(self):
        return _current.get()[1]

    def unwind(self):
        self.unwound.update(self.uncommitted or ())

    def write(self, call):
        if self.connection:
            self.connection.execute(*self._insert(call))

    async def awrite(self, call):
        if self.connection:
            await self.connection.execute(*self._insert(call))

    def _insert(self, call):
        return "INSERT INTO written VALUES (%s, %s)", (self.run.trial.id, repr(call))

    def commit_inside(self):
        self.run.start(call := current_call.get())
        self.run.perform(call)
        return self.connection.commit()

    async def acommit_inside(self):
        await self.commit_inside()

    @contextmanager
    def transaction(self, call, roll_back=False, conflicts=0):
        connection = self.run.driver.connection
        try:
            with self._entered(connection):
                with self.run.driver.broker.using(connection):
                    yield
                if not roll_back:
                    with self._committing(call, conflicts):
                        connection.commit()
        finally:
            connection.rollback()

    @asynccontextmanager
    async def atransaction(self, call, roll_back=False, conflicts=0):
        connection = self.run.driver.async_connections.pop()
        try:
            with self._entered(connection):
                async with self.run.driver.broker.using(connection):
                    yield
                if not roll_back:
                    with self._committing(call, conflicts):
                        await connection.commit()
        finally:
            await connection.rollback()
            self.run.driver.async_connections.append(connection)

    @contextmanager
    def _entered(self, connection):
        token = _current.set((connection, []))
        try:
            yield
        finally:
            self.run.unsettled.update(self.uncommitted)
            _current.reset(token)

    @contextmanager
    def _committing(self, call, conflicts):
        run = self.run
        if run.refused:
            raise StepError("The oracle commits nothing after a refusal.")
        # Only while its steps really run. In a replay the conflict is over, so the product must recall it.
        # If the program has caught its run's suspension, it is for the product to fail this commit.
        if conflicts and set(self.uncommitted) - self.unwound and run.perform(call) + call.nth < conflicts:
            raise SerializationFailure
        run.point("before", f"the commit of {call}")
        yield
        run.trial.final.update(self.uncommitted)
        run.unstored.difference_update(self.uncommitted)
        self.uncommitted.clear()
        run.point("after", f"the commit of {call}")

    @contextmanager
    def savepoint(self, roll_back=False):
        execute, kept, failed = self.connection.execute, len(self.uncommitted), True
        execute("SAVEPOINT program")
        try:
            yield
            failed = False
        finally:
            execute(self._end_savepoint(kept, failed or roll_back))

    @asynccontextmanager
    async def asavepoint(self, roll_back=False):
        execute, kept, failed = self.connection.execute, len(self.uncommitted), True
        await execute("SAVEPOINT program")
        try:
            yield
            failed = False
        finally:
            await execute(self._end_savepoint(kept, failed or roll_back))

    def _end_savepoint(self, kept, roll_back):
        if not roll_back:
            return "RELEASE program"
        self.run.unsettled.update(self.uncommitted[kept:])
        del self.uncommitted[kept:]
        return "ROLLBACK TO program; RELEASE program"
