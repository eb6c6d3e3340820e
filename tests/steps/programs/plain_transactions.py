"""The oracle's transactions. One is a list of the calls that have written in it."""

from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from psycopg.errors import SerializationFailure

from tests.steps.programs.library import current_call
from tests.steps.programs.plain_steps import Refused

_written = ContextVar("written", default=None)


class PlainTransactions:
    def __init__(self, oracle):
        self.oracle = oracle
        self.open = {}

    def write(self, call):
        if (written := _written.get()) is not None:
            written.append(call)

    async def awrite(self, call):
        self.write(call)

    def commit_inside(self):
        self.oracle.perform(current_call.get())
        raise self.oracle.stop(Refused())

    acommit_inside = commit_inside

    @contextmanager
    def transaction(self, call, roll_back=False, conflicts=0):
        oracle = self.oracle
        token = _written.set(written := self.open.setdefault(call, []))
        try:
            with self.savepoint(roll_back):
                yield
                at_risk = conflicts and written and not oracle.stopped
                if at_risk and oracle.perform(call) + call.nth < conflicts:
                    oracle.unsettled.add(oracle.latest)
                    oracle.unsettled_errors.append(error := SerializationFailure())
                    raise error
            if not oracle.stopped:
                oracle.story.rows += written
        finally:
            _written.reset(token)
            del self.open[call]

    @contextmanager
    def savepoint(self, roll_back=False, of_step=False):
        written = _written.get()
        kept, failed = len(written or ()), True
        try:
            yield
            failed = False
        finally:
            if written and (failed or roll_back):
                if not of_step:
                    self.oracle.unsettled |= {(call, self.oracle.tries[call] - 1) for call in written[kept:]}
                del written[kept:]

    @contextmanager
    def rolled_back_meanwhile(self):
        """A step's backoff rolls its transaction back, so the earlier steps there run again afterwards."""
        written, hour = _written.get() or [], self.oracle.hour
        again, written[:] = written[:], []
        try:
            yield
        finally:
            written += again
            for call in again if self.oracle.hour > hour else ():
                self.oracle.perform(call, again=True)

    @property
    def uncommitted_elsewhere(self):
        return any(written and written is not _written.get() for written in self.open.values())

    @asynccontextmanager
    async def atransaction(self, call, **how):
        with self.transaction(call, **how):
            yield

    @asynccontextmanager
    async def asavepoint(self, **how):
        with self.savepoint(**how):
            yield
