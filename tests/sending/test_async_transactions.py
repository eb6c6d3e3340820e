"""Awaited sends in the transaction of an app's asynchronous connection."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from functools import partial

import asyncpg
import psycopg
import pytest
from sqlalchemy import MetaData, Table
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine

from mainline_jobs import ConfigurationError
from mainline_jobs.store.databases import scratch_database_on
from mainline_jobs.testing import open_sandbox
from tests.support import count_states

AWKWARD = "100% :name %s $1 'q' \\ \0 é"

# Each of these opens a transaction, and gives what `using` takes.


@asynccontextmanager
async def with_asyncpg(url):
    async with (
        asyncpg.create_pool(url, min_size=1) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        # Many apps set this, which would encode our JSON a second time.
        await connection.set_type_codec("json", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
        yield connection


@asynccontextmanager
async def with_psycopg(url, **options):
    async with await psycopg.AsyncConnection.connect(url, **options) as connection, connection.transaction():
        yield connection


@asynccontextmanager
async def with_pipeline(url):
    async with with_psycopg(url) as connection, connection.pipeline():
        yield connection


@asynccontextmanager
async def with_sqlalchemy(url, driver, shape):
    connect = asyncpg.connect if driver == "asyncpg" else psycopg.AsyncConnection.connect
    engine = create_async_engine(f"postgresql+{driver}://", async_creator=lambda: connect(url))
    binds = {"binds": {Table("orders", MetaData()): engine}} if shape == "binds" else {"bind": engine}
    sessions = async_sessionmaker(**binds)
    try:
        if shape == "scoped":
            scoped = async_scoped_session(sessions, asyncio.current_task)
            async with scoped.begin():
                yield scoped
        else:
            async with (engine if shape == "connection" else sessions).begin() as connection:
                yield connection
    finally:
        await engine.dispose()


LIBRARIES = {
    "asyncpg": with_asyncpg,
    "psycopg": with_psycopg,
    "psycopg-raw-scalars": partial(
        with_psycopg, cursor_factory=psycopg.AsyncRawCursor, row_factory=psycopg.rows.scalar_row
    ),
    "psycopg-pipeline": with_pipeline,
    "sqlalchemy-session-asyncpg": partial(with_sqlalchemy, driver="asyncpg", shape="session"),
    "sqlalchemy-connection-asyncpg": partial(with_sqlalchemy, driver="asyncpg", shape="connection"),
    "sqlalchemy-binds-psycopg": partial(with_sqlalchemy, driver="psycopg", shape="binds"),
    "sqlalchemy-scoped-psycopg": partial(with_sqlalchemy, driver="psycopg", shape="scoped"),
}


class Abandon(Exception):
    pass


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_sort_of_send_commits_and_rolls_back_with_the_callers_transaction(
    broker, url, work, ran, library
):
    async def send_each_sort(value):
        first, _, _ = await asyncio.gather(
            work.asend(value), work.asend(value), broker.aenqueue_many([work.message(value)])
        )
        waiting = await work.asend_with_options(args=[value], unique_key="a:b%", after=[first])
        double = await work.asend_with_options(args=["double"], unique_key="a:b%")
        assert double.message_id == waiting.message_id
        assert await broker.sender.writer.aquery("SELECT count(*) + %s::integer FROM dramatiq.job", [0]) == [
            (4,)
        ]
        assert await broker.sender.writer.aquery("DELETE FROM dramatiq.paused") == []
        assert sandbox.sent() == []

    async def main():
        with suppress(Abandon):
            async with LIBRARIES[library](url) as connection, broker.using(connection):
                await send_each_sort("rolled back")
                raise Abandon
        async with LIBRARIES[library](url) as connection:
            with broker.using(connection):
                await send_each_sort(AWKWARD)

    with open_sandbox(broker, url) as sandbox:
        asyncio.run(main())
        sandbox.drain()
    assert ran == [AWKWARD] * 4


def test_an_error_beside_sends_under_way_rolls_all_of_them_back(broker, database, url, work):
    async def fail():
        raise Abandon

    async def main():
        with pytest.raises(Abandon):  # noqa: PT012 (the error has to pass through the transaction)
            async with with_asyncpg(url) as connection, broker.using(connection):
                sends = [asyncio.create_task(work.asend(n)) for n in range(3)]
                await asyncio.gather(*sends, fail())
        _, *late = await asyncio.gather(*sends, return_exceptions=True)
        assert [type(error) for error in late] == [ConfigurationError] * 2

    asyncio.run(main())
    assert count_states(database) == {}


def test_misuse_is_refused_and_sends_nothing(broker, database, url, work):
    async def outlive(ended):
        await ended.wait()
        await work.asend(1)

    async def main():
        ended = asyncio.Event()
        async with with_psycopg(url) as connection, broker.using(connection):
            task = asyncio.create_task(outlive(ended))
            with pytest.raises(ConfigurationError, match=r"actor\.asend"):
                work.send(2)
            with pytest.raises(ConfigurationError, match=r"actor\.asend"):
                await asyncio.to_thread(broker.enqueue_many, [work.message(3)])
            with pytest.raises(ConfigurationError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, work.asend(4))
        ended.set()
        with pytest.raises(ConfigurationError, match="has ended"):
            await task
        with (
            psycopg.connect(url) as blocking,
            broker.using(blocking),
            pytest.raises(ConfigurationError, match=r"actor\.send"),
        ):
            await asyncio.gather(work.asend(5))

    asyncio.run(main())
    assert count_states(database) == {}


def test_a_task_that_began_outside_the_block_does_not_join(broker, database, url, work):
    async def main():
        async with with_psycopg(url) as connection:
            sibling = asyncio.create_task(work.asend(1))
            async with broker.using(connection):
                await sibling
            raise psycopg.Rollback

    asyncio.run(main())
    assert count_states(database) == {"ready": 1}


def test_the_sandbox_refuses_a_connection_to_another_database(broker, url, server_url, work):
    async def main(other):
        async with with_asyncpg(other) as connection, broker.using(connection):
            await work.asend(1)

    with (
        scratch_database_on(server_url) as other,
        open_sandbox(broker, url),
        pytest.raises(ConfigurationError, match="another database"),
    ):
        asyncio.run(main(other))
