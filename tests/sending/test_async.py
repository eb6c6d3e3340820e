"""Awaited sends on the broker's own connections."""

import asyncio
import pickle
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import timedelta

import dramatiq
import psycopg
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import ResultFailure, ResultMissing, ResultTimeout

from mainline_jobs import Broker, DatabaseError, DatabaseUnavailable, MessageError, Registry, actor
from mainline_jobs.sending import async_batcher
from mainline_jobs.store import database as pool
from mainline_jobs.store import sending
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, wait_until


@pytest.fixture
def work(routed):
    return routed(actor_name="work", store_results=True, max_retries=0)(lambda value: 12 // value)


def values(database):
    return sorted(value for (value,) in database.query("SELECT message -> 'args' -> 0 FROM dramatiq.job"))


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.mark.dramatiq
def test_a_result_is_awaited_as_it_is_got(broker, work, start_worker):
    async def main():
        message = await work.asend(4)
        with pytest.raises(ResultMissing):
            await message.aget_result()
        with pytest.raises(ResultTimeout):
            await message.aget_result(block=True, timeout=timedelta(milliseconds=20))
        start_worker()
        assert await message.aget_result(block=True) == 3
        assert await broker.aget_result(message.message_id) == 3
        with pytest.raises(ResultFailure, match="ZeroDivisionError"):
            await (await work.asend(0)).aget_result(block=True)

    asyncio.run(main())


@pytest.mark.dramatiq
def test_what_is_returned_serves_as_any_message(broker, database, work):
    message = work.message(1)
    sent = asyncio.run(broker.aenqueue(message))
    assert message == sent == pickle.loads(pickle.dumps(sent)) == dramatiq.Message.decode(sent.encode())
    assert broker.enqueue(sent) == message
    asyncio.run(work.asend_with_options(args=[2], after=[sent]))
    asyncio.run(work.asend_with_options(args=[3], delay=timedelta(hours=1)))
    assert count_states(database) == {"ready": 1, "blocked": 1, "scheduled": 1}


def test_concurrent_sends_share_a_commit_and_each_gets_its_own_match(database, work):
    waiting = {key: work.send_with_options(args=[0], unique_key=key) for key in "ab"}
    keys = ["b", None, "a", "c", None, "c"]

    async def main():
        return await asyncio.gather(*(work.asend_with_options(args=[1], unique_key=key) for key in keys))

    b, one, a, c, other, c_again = (message.message_id for message in asyncio.run(main()))
    assert (a, b, c) == (waiting["a"].message_id, waiting["b"].message_id, c_again)
    sql = "SELECT count(*), count(DISTINCT xmin::text) FROM dramatiq.queue WHERE message_id::text IN %s"
    assert database.query(sql, [(one, c, other)]) == [(3, 1)]


def test_a_message_that_is_refused_fails_alone(database, work):
    database.query("ALTER TABLE dramatiq.queue ADD CHECK (priority <> 13)")

    async def main():
        sends = [work.asend_with_options(args=[n], priority=n) for n in range(20)]
        return await asyncio.gather(*sends, work.asend(object()), return_exceptions=True)

    failed = {n: type(sent) for n, sent in enumerate(asyncio.run(main())) if isinstance(sent, Exception)}
    assert failed == {13: DatabaseError, 20: MessageError}
    assert values(database) == [n for n in range(20) if n != 13]


def test_sends_that_wait_for_a_lock_hold_up_no_others(broker, database, url, work):
    finished = work.send(-1)
    database.query("UPDATE dramatiq.queue SET state = 'done', mtime = now()")

    async def main(connection, held):
        # More of them than there are connections.
        blocked = asyncio.gather(*(broker.aenqueue(held) for _ in range(25)))
        await asyncio.gather(broker.aenqueue(finished), work.asend(1))
        await work.asend(2)
        assert not blocked.done()
        # Though its first trip came to nothing, the finished job is not taken for one that was just stored.
        assert count_states(database) == {"ready": 3}
        connection.commit()
        assert {message.message_id for message in await blocked} == {held.message_id}

    with closing(psycopg.connect(url)) as connection:
        with broker.using(connection):
            held = work.send_with_options(args=[3], tenant="acme")
        asyncio.run(main(connection, held))
    assert values(database) == [-1, 1, 2, 3]


def test_a_plain_send_whose_message_is_in_an_open_transaction_waits_alone(broker, database, url, work):
    async def main(connection, held):
        blocked = asyncio.ensure_future(broker.aenqueue(held))
        await asyncio.gather(work.asend(1), work.asend(2))
        assert not blocked.done()
        connection.rollback()
        await blocked

    with closing(psycopg.connect(url)) as connection:
        with broker.using(connection):
            held = work.send(3)
        asyncio.run(main(connection, held))
    assert values(database) == [1, 2, 3]


def test_a_send_gives_up_on_a_lock_in_the_end(broker, url, work, monkeypatch):
    monkeypatch.setattr(async_batcher, "LOCK_WAIT", 0.1)
    with closing(psycopg.connect(url)) as connection:
        with broker.using(connection):
            held = work.send(1)
        with pytest.raises(DatabaseUnavailable, match="open transaction"):
            asyncio.run(broker.aenqueue(held))


def test_the_loop_runs_during_a_trip_and_a_cancelled_sender_strands_nobody(database, work, monkeypatch):
    under_way, go_on, send_shared = threading.Event(), threading.Event(), sending.send_shared

    def held_up(*arguments):
        under_way.set()
        assert go_on.wait(30)
        return send_shared(*arguments)

    monkeypatch.setattr(sending, "send_shared", held_up)

    async def main():
        early, late, kept = (asyncio.create_task(work.asend(n)) for n in range(3))
        await asyncio.sleep(0)
        early.cancel()
        await until(under_way.is_set)
        late.cancel()
        assert not kept.done()
        go_on.set()
        await kept

    asyncio.run(main())
    assert values(database) == [1, 2]


def test_a_lost_reply_does_not_run_a_finished_job_again(database, work, monkeypatch):
    send_shared = sending.send_shared

    def lose_the_reply(*arguments):
        monkeypatch.setattr(sending, "send_shared", send_shared)
        send_shared(*arguments)
        database.query("UPDATE dramatiq.queue SET state = 'done', mtime = now()")
        raise DatabaseUnavailable("lost")

    async def main():
        await asyncio.gather(work.asend(1), work.asend(2))

    monkeypatch.setattr(sending, "send_shared", lose_the_reply)
    asyncio.run(main())
    assert count_states(database) == {"done": 2}


def test_in_an_outage_a_long_line_of_callers_fails_together(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0.2)
    broker = Broker(f"postgresql:///none?host={tmp_path}", registry=Registry())
    tries = []
    retrying = broker.database.retrying
    monkeypatch.setattr(broker.database, "retrying", lambda work: (tries.append(1), retrying(work))[1])

    async def main():
        calls = [broker.sender.writer.aquery("SELECT 1") for _ in range(200)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert {type(error) for error in asyncio.run(main())} == {DatabaseUnavailable}
    assert len(tries) < 100


@pytest.mark.parametrize("count", [0, 3, 3500])
def test_many_are_stored_from_either_sort_of_iterable(broker, database, work, count):
    async def messages():
        for n in range(count):
            yield work.message(n)

    assert asyncio.run(broker.aenqueue_many(messages())) == count
    assert asyncio.run(broker.aenqueue_many(map(work.message, range(count)))) == count
    assert values(database) == sorted([*range(count)] * 2)


@pytest.mark.parametrize("ending", ["raises", "is cancelled", "is refused", "loses its loop"])
def test_many_are_stored_all_or_none(broker, database, work, ending):
    database.query("ALTER TABLE dramatiq.queue ADD CHECK (priority <> 13)")
    open_ones = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"

    async def messages():
        for n in range(2100):
            yield work.message(n)
        await until(lambda: database.query(open_ones))
        if ending == "raises":
            raise KeyError
        if ending == "is refused":
            while True:
                yield work.message_with_options(args=[0], priority=13)
        (asyncio.current_task().cancel if ending == "is cancelled" else asyncio.get_running_loop().stop)()
        await asyncio.Event().wait()

    expected = {"raises": KeyError, "is cancelled": asyncio.CancelledError, "is refused": DatabaseError}
    with asyncio.Runner() as runner:
        with pytest.raises(expected.get(ending, RuntimeError)):
            runner.run(broker.aenqueue_many(messages()))
        wait_until(lambda: not database.query(open_ones))
    assert values(database) == []


def test_other_tasks_run_while_many_are_built(broker, work):
    turns = []

    def messages():
        asyncio.get_running_loop().call_soon(turns.append, 1)
        for n in range(3):
            time.sleep(0.005)
            yield work.message(n)
        assert turns

    assert asyncio.run(broker.aenqueue_many(messages())) == 3


def test_an_async_job_sends_and_awaits_in_a_worker_and_in_the_sandbox(
    broker, url, routed, work, start_worker
):
    @routed("parents", store_results=True)
    async def parent(wait):
        child = await work.asend(6)
        await broker.aenqueue_many([work.message(1)])
        return await child.aget_result(block=True) if wait else None

    with open_sandbox(broker, url) as sandbox:
        asyncio.run(parent.asend(False))
        assert sorted(run.kind for run in sandbox.drain()) == ["parent", "work", "work"]
        sandbox.assert_sent(work, 6)
    start_worker()
    assert parent.send(True).get_result(block=True, timeout=30_000) == 2


@pytest.mark.parametrize(
    "patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"], ids=["plain", "gevent"]
)
def test_a_forked_child_sends_by_itself(app, patch):
    app.write("""
        registry.add_queue("work", budget=1)
        registry.add_kind("work", queue="work")

        @actor
        def work(value):
            pass
    """)
    script = f"""{patch}
import asyncio, os
from app import broker, work

async def send(first):
    await asyncio.gather(*(work.asend(n) for n in range(first, first + 5)))

asyncio.run(send(0))
if not (child := os.fork()):
    asyncio.run(send(5))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
asyncio.run(send(10))
"""
    subprocess.run([sys.executable, "-c", script], cwd=app.folder, env=app.env, check=True, timeout=60)
    assert values(app.database) == list(range(15))


@pytest.mark.dramatiq
def test_actors_of_dramatiqs_decorator_and_of_its_stub_broker_can_be_awaited(broker, database):
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("plain", queue="work")
    asyncio.run(dramatiq.actor(lambda n: None, actor_name="plain", queue_name="work").asend(1))
    assert values(database) == [1]
    stub = StubBroker(middleware=[])
    stub.registry = broker.registry
    asyncio.run(actor(lambda n: None, actor_name="plain", broker=stub).asend(2))
    assert dramatiq.Message.decode(stub.queues["work"].get_nowait()).args == (2,)


def test_an_app_that_awaits_a_send_loads_no_driver_or_framework(app):
    loaded = app.write("""
        registry.add_queue("work", budget=1)
        registry.add_kind("work", queue="work")
        work = actor(lambda: None, actor_name="work")
    """).python("""
        work.send()
        asyncio.run(work.asend())
        print(*sys.modules)
    """)
    assert not {"asyncpg", "psycopg", "sqlalchemy", "fastapi", "starlette", "a2wsgi"} & {*loaded.split()}
