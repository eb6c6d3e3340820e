import asyncio
import contextvars
import threading
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial

import django.db
import dramatiq
import psycopg
import psycopg.rows
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm
from django.conf import settings
from django.db import transaction

from mainline_jobs import Broker, ConfigurationError, Registry
from tests.support import count_states, wait_for_state, wait_until

# Each of these yields a function that opens a transaction and gives what `using` takes.


@contextmanager
def with_psycopg2(url, **options):
    with closing(psycopg2.connect(url, **options)) as connection:
        yield lambda: connection


@contextmanager
def with_psycopg(url, **options):
    @contextmanager
    def begin():
        with connection.transaction():
            yield connection

    with psycopg.connect(url, **options) as connection:
        yield begin


@contextmanager
def with_django(url):
    @contextmanager
    def begin():
        with transaction.atomic():
            yield django.db.connection

    if not settings.configured:
        settings.configure(USE_TZ=True, LOGGING_CONFIG=None)
        django.setup()
    options = psycopg.conninfo.conninfo_to_dict(url)
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    django.db.connections["default"] = django.db.ConnectionHandler({"default": default})["default"]
    try:
        yield begin
    finally:
        django.db.connection.close()
        del django.db.connections["default"]


@contextmanager
def with_sqlalchemy(url, driver, session):
    engine = sqlalchemy.create_engine(f"postgresql+{driver.__name__}://", creator=lambda: driver.connect(url))
    yield sqlalchemy.orm.sessionmaker(engine).begin if session else engine.begin
    engine.dispose()


@contextmanager
def with_pipeline(url):
    @contextmanager
    def begin():
        with connection.pipeline(), connection.transaction():
            yield connection

    with psycopg.connect(url) as connection:
        yield begin


@contextmanager
def with_binds(url):
    """A session with an engine for each table, of which one has the jobs."""
    name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
    ours = sqlalchemy.create_engine(f"postgresql+psycopg:///{name}", creator=lambda: psycopg.connect(url))
    tables = [sqlalchemy.Table(name, sqlalchemy.MetaData()) for name in "ab"]
    binds = dict(zip(tables, [sqlalchemy.create_engine("sqlite://"), ours], strict=True))
    yield sqlalchemy.orm.sessionmaker(binds=binds).begin
    ours.dispose()


LIBRARIES = {
    "psycopg2": with_psycopg2,
    "psycopg2-dicts": partial(with_psycopg2, cursor_factory=psycopg2.extras.RealDictCursor),
    "psycopg": with_psycopg,
    "psycopg-dicts": partial(with_psycopg, row_factory=psycopg.rows.dict_row),
    "psycopg-raw-scalars": partial(
        with_psycopg, cursor_factory=psycopg.RawCursor, row_factory=psycopg.rows.scalar_row
    ),
    "psycopg-pipeline": with_pipeline,
    "sqlalchemy-binds": with_binds,
    "django": with_django,
    "sqlalchemy-connection-psycopg2": partial(with_sqlalchemy, driver=psycopg2, session=False),
    "sqlalchemy-connection-psycopg": partial(with_sqlalchemy, driver=psycopg, session=False),
    "sqlalchemy-session-psycopg2": partial(with_sqlalchemy, driver=psycopg2, session=True),
    "sqlalchemy-session-psycopg": partial(with_sqlalchemy, driver=psycopg, session=True),
}
AWKWARD = "100% :name %s $1 'q' \\ \0 é"


class Abandon(Exception):
    pass


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_sort_of_send_commits_and_rolls_back_with_the_callers_transaction(
    broker, database, url, start_worker, work, ran, library
):
    def send_each_sort(value):
        first = work.send(value)
        waiting = work.send_with_options(args=[value], unique_key="a:b%", after=[first])
        assert work.send_with_options(args=["double"], unique_key="a:b%").message_id == waiting.message_id
        broker.enqueue_many([work.message(value), work.message(value)])
        group = dramatiq.group([work.message(value)])
        group.add_completion_callback(work.message(value))
        group.run()
        assert count_states(database) == {}

    start_worker()
    with LIBRARIES[library](url) as begin:
        with suppress(Abandon), begin() as connection, broker.using(connection):
            send_each_sort("rolled back")
            raise Abandon
        with begin() as connection, broker.using(connection):
            send_each_sort(AWKWARD)
    wait_until(lambda: count_states(database) == {"done": 6})
    assert ran == [AWKWARD] * 6


def test_a_rolled_back_send_never_runs_on_a_real_worker(app):
    app.write("""
        registry.add_queue("work", budget=1)
        registry.add_kind("work", queue="work")

        @actor
        def work(value):
            note(value)
    """).worker()
    app.python("""
        import psycopg2
        connection = psycopg2.connect(os.environ["DATABASE_URL"])
        with broker.using(connection):
            work.send("rolled back")
            connection.rollback()
            work.send("committed")
            connection.commit()
            work.send("never committed")
    """)
    wait_until(lambda: count_states(app.database) == {"done": 1})
    assert app.notes == ["committed"]


def test_a_savepoint_takes_back_only_its_own_sends(broker, database, url, work):
    with psycopg.connect(url) as connection, broker.using(connection), connection.transaction():
        kept = work.send(1)
        with connection.transaction(force_rollback=True):
            broker.enqueue_many(work.message(n) for n in range(600))
    assert database.query("SELECT id::text FROM dramatiq.job") == [(kept.message_id,)]


def test_only_this_thread_joins_and_only_inside_the_innermost_block(broker, database, url, work):
    with closing(psycopg.connect(url)) as outer, psycopg.connect(url) as inner:
        with broker.using(outer):
            thread = threading.Thread(target=contextvars.Context().run, args=[work.send, "thread"])
            thread.start()
            thread.join()
            with broker.using(inner):
                work.send("inner")
            work.send("outer")
        work.send("afterwards")
    sent = database.query("SELECT message -> 'args' ->> 0 FROM dramatiq.job ORDER BY 1")
    assert sent == [("afterwards",), ("inner",), ("thread",)]


def test_a_task_or_thread_started_in_an_open_block_cannot_send_outside_it(broker, database, url, work):
    async def send(value):
        work.send(value)

    async def main(connection):
        sibling = asyncio.create_task(send("sibling"))
        with broker.using(connection):
            await sibling
            for child in asyncio.create_task(send("task")), asyncio.to_thread(work.send, "thread"):
                with pytest.raises(ConfigurationError, match="in the block itself"):
                    await child
            await send("own")
            later = asyncio.create_task(send("later"))
        await later

    with closing(psycopg.connect(url)) as connection:
        asyncio.run(main(connection))
    sent = database.query("SELECT message -> 'args' ->> 0 FROM dramatiq.job ORDER BY 1")
    assert sent == [("later",), ("sibling",)]


def test_a_blocking_send_joins_an_async_session_only_in_run_sync(broker, database, url, work):
    def send(session):
        with broker.using(session):
            work.send(1)

    async def main():
        engine = sqlalchemy.ext.asyncio.create_async_engine(
            "postgresql+psycopg://", async_creator=lambda: psycopg.AsyncConnection.connect(url)
        )
        async with sqlalchemy.ext.asyncio.async_sessionmaker(engine).begin() as session:
            with pytest.raises(ConfigurationError, match="asend"):
                send(session)
            await session.run_sync(send)
            assert count_states(database) == {}
        await engine.dispose()

    asyncio.run(main())
    assert count_states(database) == {"ready": 1}


@pytest.mark.parametrize("wrong", [None, "postgresql://", sqlalchemy.create_engine("postgresql+psycopg://")])
def test_what_is_not_a_connection_is_refused(wrong):
    with (
        pytest.raises(ConfigurationError, match="takes a psycopg2"),
        Broker(registry=Registry()).using(wrong),
    ):
        pass


def test_an_open_transaction_holds_up_no_other_job(broker, database, url, routed, start_worker, work):
    finish = threading.Event()
    parent = routed(actor_name="parent")(lambda: finish.wait(30)).send()
    start_worker()
    wait_for_state(database, parent, "running")
    with psycopg.connect(url) as connection:
        with broker.using(connection):
            child = work.send_with_options(args=[1], after=[parent], concurrency_key="k")
            work.send_with_options(args=[2], concurrency_key="k")
            work.send_with_options(args=[3], delay=timedelta(hours=1))
        finish.set()
        wait_for_state(database, parent, "done")
        wait_for_state(database, work.send_with_options(args=[4], concurrency_key="k"), "done")
    wait_for_state(database, child, "done")


def test_sends_and_statements_join_a_frameworks_transaction_unless_a_block_names_another(
    broker, database, url, work
):
    writer = broker.sender.writer
    with closing(psycopg.connect(url)) as ambient, psycopg.connect(url) as named:
        writer.transactions.ambient = lambda: ambient
        work.send("ambient")
        assert writer.query("SELECT pg_backend_pid() + %s", [0]) == [(ambient.info.backend_pid,)]
        with broker.using(named):
            work.send("named")
        writer.transactions.ambient = lambda: None
        work.send("alone")
        assert asyncio.run(writer.aquery("SELECT count(*) FROM dramatiq.job")) == [(1,)]
    sent = database.query("SELECT message -> 'args' ->> 0 FROM dramatiq.job ORDER BY 1")
    assert sent == [("alone",), ("named",)]


def test_a_session_whose_engines_cannot_be_told_apart_is_refused(broker, work):
    tables = [sqlalchemy.Table(name, sqlalchemy.MetaData()) for name in "ab"]
    session = sqlalchemy.orm.Session(binds={table: sqlalchemy.create_engine("sqlite://") for table in tables})
    with broker.using(session), pytest.raises(ConfigurationError, match="bind_arguments"):
        work.send(1)
