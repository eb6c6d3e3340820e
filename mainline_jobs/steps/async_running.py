"""The async versions of `running.py` and `waiting.py`. The job's sequencer orders their endings."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any

from mainline_jobs.steps import inputs, joining, waiting
from mainline_jobs.steps.inputs import Digests
from mainline_jobs.steps.journal import Journal
from mainline_jobs.steps.running import StepRun, inside
from mainline_jobs.steps.sequencer import Sequencer
from mainline_jobs.steps.transactions import Transaction
from mainline_jobs.steps.turns import Turn
from mainline_jobs.steps.waiting import WaitSpec
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncQuery, async_savepoint
from mainline_jobs.store.steps import Sort
from mainline_middleware.tasks import JobTasks, watched


@asynccontextmanager
async def _sequencer(journal: Journal, sort: Sort, name: str) -> AsyncIterator[tuple[Sequencer, str]]:
    """Yield the job's sequencer, and the call's branch (which task it is in, for its digests).

    On an event loop that the job made itself, as with `asyncio.run`, each call gets a sequencer of its own.
    """
    tasks = watched.get()
    if tasks is not None and tasks.root.get_loop() is asyncio.get_running_loop():
        observer = tasks.observer
        sequencer = observer if isinstance(observer, Sequencer) else Sequencer(journal, tasks)
        yield sequencer, sequencer.branch(sort, name)
        return
    if not journal.own_loop.acquire(blocking=False):
        journal.refuse(
            f"step {name!r} runs beside another on an event loop that the job has made, where their order "
            "cannot be replayed. Make the actor an `async def`. Then retry the job."
        )
    sequencer = Sequencer(journal, JobTasks(asyncio.current_task()))
    try:
        yield sequencer, ""
    finally:
        journal.own_loop.release()
        await sequencer.finish()


async def wait(journal: Journal, sort: Sort, name: str, terms: WaitSpec) -> Any:
    async with _sequencer(journal, sort, name) as (sequencer, branch):
        kinds = journal.shared.kinds
        digests = (
            inputs.of_call(terms.messages, branch, kinds) if sort == "call" else Digests("", "", branch, {})
        )
        if sort in ("sleep", "call") and sequencer.made_in_cleanup():
            terms = terms._replace(cleaning_up=True)
        async with sequencer.step(sort, name, digests, terms.cleaning_up) as step:
            if (ended := step.ended) is not None:
                await sequencer.replay(step, ended)
                return waiting.result(journal, step, terms, ended)
            if step.stored is None:
                async with sequencer.running(step):
                    if journal.has_pending_endings or sort == "call":
                        joined = await joining.abefore_wait(journal)
                        await sequencer.to_its_end(partial(waiting.begin, journal, step, terms, joined))
            ended, turn = await sequencer.wait(step, terms)
            await sequencer.turn(turn)
            return waiting.result(journal, step, terms, ended, turn.position)


class AsyncStepRun(StepRun):
    """One call of `step.arun`."""

    _sequencer: Sequencer
    _turn: Turn | None = None
    _write: "asyncio.Future[None] | None" = None

    async def arun(self, name: str, cleaning_up: bool) -> Any:
        async with _sequencer(self.journal, "run", name) as (self._sequencer, branch):
            return await self._step(name, inputs.of_run(self.fn, self.args, self.kwargs, branch), cleaning_up)

    async def _step(self, name: str, digests: Digests, cleaning_up: bool) -> Any:
        sequencer = self._sequencer
        async with sequencer.step(
            "run", name, digests, cleaning_up or sequencer.made_in_cleanup()
        ) as self.step:
            if (ended := self.step.stored) is not None:
                if ended.ending == "rolled_back":
                    # If this statement fails, the transaction cannot commit anyway.
                    with suppress(Exception):
                        if query := await joining.acaller(self.journal):
                            await query(*steps.forbid_commit(name))
                await sequencer.replay(self.step, ended)
                return self.replay(ended)
            backoff = self.stored_backoff()
            while True:
                if backoff is not None:
                    _, turn = await sequencer.wait(*backoff)
                    turn.future.cancel()  # The job never sees a backoff end, so it needs no turn.
                async with sequencer.running(self.step):
                    try:
                        value = await self._try()
                        break
                    except _Failed as failed:
                        error = failed.error
                    if (backoff := self.backoff_after(error)) is not None:
                        # Store the backoff now, since another task may end the attempt before the job is
                        # suspended.
                        await sequencer.to_its_end(partial(waiting.store_backoff, self.journal, *backoff))
                if backoff is None:
                    await sequencer.turn(turn := sequencer.reserve(self.step, next(self.journal.order)))
                    self.fail(error, turn.position)
                    raise error
            assert self._turn is not None
            self.step.finished = True
            await sequencer.turn(self._turn, self._write)
            return value

    async def _try(self) -> Any:
        try:
            query = await joining.acaller(self.journal)
            return await (self._run_in_transaction(query) if query else self._run_without_transaction())
        except BaseException as error:
            if self._turn is not None:
                self._turn.future.cancel()
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise _Failed(error) from None

    async def _run_without_transaction(self) -> Any:
        journal, sequencer = self.journal, self._sequencer
        if journal.has_pending_endings:
            await sequencer.to_its_end(partial(journal.finalize_endings, self.step))
        record, value = self.record(await self._acall())
        self._turn = sequencer.reserve(self.step, record.position)
        self._write = sequencer.in_thread(partial(journal.write, record))
        return value

    async def _run_in_transaction(self, query: AsyncQuery) -> Any:
        block = self.journal.shared.sender.writer.transactions.block.get()
        # Savepoints nest, so the steps of one transaction run one at a time.
        async with block.one_step if block else nullcontext():
            transaction = await self._begin(query)
            try:
                savepoint = await async_savepoint(query, joining.async_connection(self.journal))
            except Exception as error:
                self.refuse_autocommit(error)
                raise
            try:
                record, value = self.record(await self._acall())
                self._turn = self._sequencer.reserve(self.step, record.position)
                if not await query(*steps.record_one(record, transaction.id)):
                    self.refuse_ended_transaction()
                await savepoint.release()
            except BaseException:
                if savepoint.guarded or await self._sequencer.in_thread(partial(self.is_open, transaction)):
                    with suppress(Exception):
                        await savepoint.roll_back()
                raise
            self.written(transaction, record)
            return value

    async def _begin(self, query: AsyncQuery) -> Transaction:
        journal = self.journal
        try:
            transaction, lost = await joining.ajoin(journal, query)
        except Exception:
            await self._sequencer.to_its_end(partial(journal.finalize_endings, self.step))
            raise
        await self._sequencer.to_its_end(partial(journal.finalize_endings, self.step, transaction, lost))
        return transaction

    async def _acall(self) -> Any:
        journal, name = self.journal, self.step.key.name
        fn: Callable[..., Any] = journal.shared.stubs.get(name, self.fn)
        limit = asyncio.timeout(self.policy.time_limit and self.policy.time_limit / 1000)
        token = inside.set(name)
        self.step.clock = perf_counter()
        try:
            with journal.spans.around(self.step.key) if journal.spans else nullcontext():
                async with limit:
                    value = fn(*self.args, **self.kwargs)
                    return await value if inspect.isawaitable(value) else value
        except TimeoutError as error:
            if limit.expired():
                raise self.time_limit_error() from error
            raise
        finally:
            inside.reset(token)


class _Failed(Exception):
    """Wraps a step's own error, to tell it from an exception that the sequencer raises."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
