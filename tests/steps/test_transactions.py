import sys
import threading
from contextlib import asynccontextmanager, closing, suppress
from datetime import timedelta

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from mainline_jobs import MessageError, StepError, step
from mainline_jobs.store import steps
from tests.support import endings, state_of, wait_for_state, wait_until

DAY = timedelta(days=1)


@pytest.fixture
def debits(database):
    database.query("CREATE TABLE debit (amount integer)")
    return lambda: sorted(amount for (amount,) in database.query("SELECT amount FROM debit"))


def debit(connection, amount):
    connection.cursor().execute("INSERT INTO debit VALUES (%s)", [amount])
    return amount


def test_a_step_commits_or_rolls_back_with_its_writes(routed, broker, url, jobs, debits, ran):
    @routed()
    def job():
        ran.append(1)
        with closing(psycopg2.connect(url)) as connection, connection, broker.using(connection):
            step.run("debit", debit, connection, 5)
            if len(ran) == 1:
                raise ValueError("before the commit")
        if len(ran) == 2:
            raise ValueError("after it")

    job.send()
    assert [run.ending for run in jobs.drain(ahead=DAY, raise_errors=False)] == ["retry", "retry", "done"]
    assert debits() == [5]


def test_a_step_whose_transaction_id_is_reused_after_a_crash_is_tried_again(
    routed, broker, url, jobs, debits, ran, monkeypatch
):
    def debit_or_crash(connection):
        ran.append(debit(connection, 5))
        if len(ran) == 1:
            monkeypatch.setattr(steps, "transaction_status", lambda database, id: "committed")
            connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")

    @routed()
    def job():
        monkeypatch.setattr(steps, "transaction_status", true_status)
        with closing(psycopg2.connect(url)) as connection, broker.using(connection):
            step.run("debit", debit_or_crash, connection)
            connection.commit()

    true_status = steps.transaction_status
    job.send()
    assert [run.ending for run in jobs.drain(ahead=DAY, raise_errors=False)] == ["retry", "done"]
    assert debits() == [5]


def test_a_transaction_that_the_job_itself_tries_again_counts_once(routed, broker, url, jobs, debits):
    @routed()
    def job():
        for amounts in ([1], [2, 3]):
            for commit in (False, True):
                with closing(psycopg2.connect(url)) as connection, broker.using(connection):
                    for amount in amounts:
                        step.run("debit", debit, connection, amount)
                    if commit:
                        connection.commit()
                        break
                    if debits()[-1:] >= amounts[-1:]:
                        break
        step.sleep("again", DAY)

    job.send()
    assert [run.ending for run in jobs.drain(ahead=DAY)] == ["snoozed", "done"]
    assert debits() == [1, 2, 3]


@pytest.mark.parametrize("committed", [True, False])
@pytest.mark.parametrize("dead_connections", [0, 1])
def test_a_job_that_tries_again_after_a_lost_commit_writes_once(
    routed, broker, url, jobs, debits, committed, dead_connections
):
    faults = ["dead"] * dead_connections + ["lost commit"]

    def transact(amount):
        fault = faults.pop() if faults else None
        with closing(psycopg2.connect(url)) as connection, broker.using(connection):
            if fault == "dead":
                connection.close()
            step.run("debit", debit, connection, amount)
            if committed or not fault:
                connection.commit()
            if fault:
                raise psycopg2.OperationalError

    @routed()
    def job():
        for amount in (1, 2, 2, 3):
            while True:
                with suppress(psycopg2.InterfaceError, psycopg2.OperationalError):
                    transact(amount)
                    break
        step.sleep("again", DAY)

    job.send()
    assert jobs.drain(ahead=DAY)[-1].ending == "done"
    assert debits() == [1, 2, 2, 3]


def test_a_try_on_a_dead_connection_uses_up_no_number(routed, broker, url, jobs, debits):
    dead = [False, True, True]

    @routed()
    def job():
        for amount in (1, 2):
            while True:
                with suppress(psycopg2.InterfaceError), closing(psycopg2.connect(url)) as connection:
                    if dead and dead.pop():
                        connection.close()
                    with broker.using(connection):
                        step.run("debit", debit, connection, amount)
                    connection.commit()
                    break
        step.sleep("again", DAY)

    job.send()
    assert [run.ending for run in jobs.drain(ahead=DAY)] == ["snoozed", "done"]
    assert debits() == [1, 2]


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "session", "async session", "asyncpg pool"])
def test_equal_steps_on_connections_that_did_not_break_take_one_run(routed, broker, url, jobs, ran, driver):
    def blocking():
        engine = create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(url))
        with closing(psycopg2.connect(url)) as kept:
            opens = {"psycopg2": lambda: kept, "psycopg": lambda: psycopg.connect(url)}
            for _ in range(3):
                with opens.get(driver, sessionmaker(engine).begin)() as connection, broker.using(connection):
                    step.run("batch", list.append, ran, 1)
        engine.dispose()

    async def awaited():
        engine = create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(url))
        async with asyncpg.create_pool(url, min_size=1) as pool:
            for _ in range(3):
                if driver == "asyncpg pool":
                    async with (
                        pool.acquire() as connection,
                        connection.transaction(),
                        broker.using(connection),
                    ):
                        await step.arun("batch", list.append, ran, 1)
                else:
                    async with async_sessionmaker(engine).begin() as session, broker.using(session):
                        await step.arun("batch", list.append, ran, 1)
        await engine.dispose()

    routed()(awaited if "async" in driver else blocking).send()
    assert ([run.ending for run in jobs.drain()], ran) == (["done"], [1, 1, 1])


def test_writes_cannot_commit_without_their_record(routed, broker, url, jobs, debits):
    @routed()
    def job():
        connection = psycopg2.connect(url)
        with closing(connection), connection, broker.using(connection), suppress(MessageError):
            step.run("debit", lambda: debit(connection, 5) and object())

    job.send()
    [run] = jobs.drain(raise_errors=False)
    assert (run.ending, isinstance(run.error, StepError), debits()) == ("dead", True, [])


def test_an_async_step_joins_its_transaction(routed, broker, url, jobs, debits, ran):
    @routed()
    async def job():
        connection = await asyncpg.connect(url)
        try:
            async with connection.transaction(), broker.using(connection):
                ran.append(await step.arun("debit", connection.execute, "INSERT INTO debit VALUES (5)"))
                if len(ran) == 1:
                    raise ValueError
        finally:
            await connection.close()
        await step.asleep("again", DAY)

    job.send()
    jobs.drain(ahead=2 * DAY, raise_errors=False)
    assert (ran, debits()) == (["INSERT 0 1"] * 3, [5])


@pytest.mark.parametrize("frozen", ["before the record", "before the commit"])
def test_a_frozen_transaction_neither_counts_nor_holds_anything_up(
    routed, broker, database, url, start_worker, debits, frozen
):
    froze, thaw, thawed = threading.Event(), threading.Event(), threading.Event()

    def freeze(moment):
        if moment == frozen and not froze.is_set():
            froze.set()
            thaw.wait(60)

    @routed(budget=3)
    def job():
        first = not froze.is_set()
        try:
            with closing(psycopg2.connect(url)) as connection, connection, broker.using(connection):
                step.run("debit", lambda: [debit(connection, 5), freeze("before the record")])
                freeze("before the commit")
        finally:
            if first:
                thawed.set()

    message = job.send()
    start_worker()
    assert froze.wait(30)
    broker.signal(message, "not held up")
    [(taken,)] = database.query(
        "SELECT dramatiq.take_back(worker, 'work', '{}', 'crashed', NULL, NULL) FROM dramatiq.queue"
    )
    assert taken == 1
    wait_until(lambda: state_of(database, message) == "done")
    thaw.set()
    assert thawed.wait(30)
    assert debits() == [5]
    assert [ending for ending, _ in endings(database, message)] == ["crashed", "done"]


def test_an_operator_does_not_wait_for_a_steps_transaction(
    routed, broker, database, url, start_worker, debits
):
    recorded = threading.Event()

    @routed()
    def job():
        with closing(psycopg2.connect(url)) as connection, connection, broker.using(connection):
            step.run("debit", debit, connection, 5)
            recorded.set()
            wait_until(lambda: False)

    message = job.send()
    start_worker()
    assert recorded.wait(30)
    assert broker.control.cancel(message) == 1
    wait_for_state(database, message, "cancelled")
    assert debits() == []


@pytest.fixture(params=["psycopg2", "psycopg", "session", "asyncpg", "async session"])
def program(request, routed, broker, url):
    """Sends `async def job(db)` as a job that has a connection of one driver.

    With a blocking driver nothing that it awaits ever suspends, so it runs as plain blocking code.
    """
    driver, awaited = request.param, "async" in request.param

    class Db:
        async def call(self, fn, *args):
            return await fn(*args) if awaited else fn(*args)

        async def execute(self, sql):
            if driver == "psycopg2":
                return self.connection.cursor().execute(sql)
            await self.call(self.connection.execute, text(sql) if "session" in driver else sql)

        async def end(self, how):
            await (self.execute(how) if driver == "asyncpg" else self.call(getattr(self.connection, how)))

        @asynccontextmanager
        async def transaction(self):
            if driver == "asyncpg":
                await self.execute("BEGIN")
            try:
                with broker.using(self.connection):
                    yield
            except BaseException:
                await self.end("rollback")
                raise
            await self.end("commit")

        async def run(self, name, fn, *args):
            if awaited:
                return await step.arun(name, fn, *args)
            return step.run(name, lambda *args: _without_a_loop(fn(*args)), *args)

        async def retried(self, name, fn, *args):
            steps = step.with_options(max_retries=1)
            if awaited:
                return await steps.arun(name, fn, *args)
            return steps.run(name, lambda *args: _without_a_loop(fn(*args)), *args)

        async def sleep(self):
            await self.call(step.asleep if awaited else step.sleep, "replay", DAY)

        async def debit(self, amount, then=None):
            await self.execute(f"INSERT INTO debit VALUES ({amount})")
            if then == "raise":
                raise ValueError
            if then:
                await (self.end(then) if then == "commit" else self.execute(then))

    async def run(job):
        db, engine = Db(), None
        if driver == "session":
            engine = create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(url))
            db.connection = sessionmaker(engine)()
        elif driver == "async session":
            engine = create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(url))
            db.connection = async_sessionmaker(engine)()
        else:
            db.connection = await db.call(sys.modules[driver].connect, url)
        try:
            await job(db)
        finally:
            await db.call(db.connection.close)
            if engine:
                await db.call(engine.dispose)

    def send(job):
        async def awaiting():
            await run(job)

        return routed(actor_name="job")(awaiting if awaited else lambda: _without_a_loop(run(job))).send()

    return send


def _without_a_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it suspended")


def test_a_retry_loop_debits_once(program, finish, debits):
    @program
    async def job(db):
        for attempt in range(3):
            with suppress(ValueError):
                async with db.transaction():
                    await db.run("charge", db.debit, attempt, "raise" if attempt == 0 else None)
                break
        await db.sleep()

    assert (finish(replay=True).ending, debits()) == ("done", [1])


@pytest.mark.parametrize("then", ["raise", "SELECT 1/0"])
def test_a_step_that_fails_leaves_no_writes_and_its_transaction_usable(program, finish, debits, then):
    @program
    async def job(db):
        async with db.transaction():
            await db.run("before", db.debit, 1)
            with suppress(Exception):
                await db.run("failing", db.debit, 2, then)
            await db.run("after", db.debit, 3)
        await db.sleep()
        await db.sleep()

    assert (finish().ending, debits()) == ("done", [1, 3])


def test_a_step_that_commits_is_refused(program, refused, debits):
    @program
    async def job(db):
        async with db.transaction():
            await db.run("debit", db.debit, 1, "commit")
        await db.sleep()

    refused("step 'debit' ended its transaction")
    assert debits() == [1]


def test_a_wait_inside_a_steps_transaction_is_refused(program, refused, debits):
    @program
    async def job(db):
        async with db.transaction():
            await db.run("debit", db.debit, 1)
            await db.sleep()

    refused("step 'replay' waits inside the transaction of step 'debit'")
    assert debits() == []


def test_a_job_that_swallows_its_suspension_cannot_commit_half_a_transaction(program, finish, debits):
    @program
    async def job(db):
        async with db.transaction():
            await db.run("debit", db.debit, 1)
            try:
                await db.retried("credit", db.debit, -1, "raise")
            except ValueError:
                raise
            except BaseException:
                pass

    assert (finish().ending, debits()) == ("dead", [])


@pytest.mark.parametrize("swallows", [True, False])
def test_a_suspension_swallowed_at_a_savepoint_is_an_error(program, jobs, debits, swallows):
    @program
    async def job(db):
        async with db.transaction():
            await db.run("debit", db.debit, 1)
            await db.execute("SAVEPOINT mine")
            try:
                await db.retried("credit", db.debit, -1, "raise")
            except BaseException:
                await db.execute("ROLLBACK TO mine")
                if not swallows:
                    raise

    [run] = jobs.drain(raise_errors=False)
    if swallows:
        assert (run.ending, debits()) == ("dead", [1])
        assert "step 'debit' was committed without the rest of its transaction" in str(run.error)
    else:
        assert (run.ending, debits()) == ("snoozed", [])


@pytest.mark.parametrize("catches", [Exception, KeyError])
def test_a_rollback_that_the_job_went_on_from_happens_again(program, jobs, finish, refused, debits, catches):
    flaky, ends = [KeyError], []

    async def job(db):
        try:
            async with db.transaction():
                await db.run("debit", db.debit, 1)
                await db.execute("INSERT INTO debit VALUES (2)")
                if flaky:
                    raise flaky.pop()
            ends.append("committed")
        except catches:
            ends.append("rolled back")
        await db.sleep()

    message = program(job)
    if catches is KeyError:
        refused("step 'debit' was rolled back in an earlier run")
    else:
        assert finish().ending == "done"
    assert (set(ends), debits(), jobs.steps(message)[0].state) == ({"rolled back"}, [], "rolled_back")


def test_a_connection_with_no_transaction_is_refused_before_the_step_runs(
    routed, broker, url, refused, debits
):
    @routed()
    def job():
        with psycopg.connect(url, autocommit=True) as connection, broker.using(connection):
            step.run("debit", debit, connection, 5)

    job.send()
    refused("has no transaction open")
    assert debits() == []


def test_a_job_may_wait_once_a_savepoint_has_rolled_its_step_back(program, finish, debits):
    @program
    async def job(db):
        async with db.transaction():
            await db.execute("SAVEPOINT mine")
            await db.run("debit", db.debit, 1)
            await db.execute("ROLLBACK TO mine")
            await db.sleep()

    assert (finish().ending, debits()) == ("done", [])


def test_a_step_that_was_rolled_back_runs_again_before_the_jobs_own_error(program, jobs, finish, debits):
    failures = [KeyError]

    @program
    async def job(db):
        async with db.transaction():
            await db.run("first", db.debit, 1)
            try:
                raise LookupError
            except LookupError:
                await db.run("handler", db.debit, 2)
                with suppress(ValueError):
                    await db.run("failing", db.debit, 3, "raise")
            await db.run("last", db.debit, 4)
            if failures:
                raise failures.pop()

    assert (finish().ending, debits()) == ("done", [1, 2, 4])
