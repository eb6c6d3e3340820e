"""An app with two shards, each on a server of its own."""

import asyncio
from datetime import timedelta
from decimal import Decimal
from functools import partial

import asyncpg
import dramatiq
import psycopg
import pytest
import sqlalchemy
from dramatiq.results import ResultFailure, ResultMissing
from sqlalchemy.orm import Session

from mainline_jobs import Broker, ConfigurationError, NoSuchJob, OptionError, step
from mainline_jobs.store import Database
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, endings, state_of, wait_for_state, wait_until


def simple(broker, job):
    @job()
    def where(price: Decimal = Decimal(1)) -> tuple[str | None, Decimal]:
        return broker.current_shard, price


def result(app, shard, message):
    with app.broker.shard(shard):
        return message.get_result(block=True, timeout=30_000)


def kinds(database):
    return sorted(kind for (kind,) in database.query("SELECT kind FROM dramatiq.job"))


def test_no_call_falls_back_on_a_default_shard(deploy, urls, databases, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", urls["eu"])
    app = deploy(simple, workers=())
    broker, message = app.broker, app.where.message()

    def in_a_transaction():
        with psycopg.connect(urls["eu"]) as connection, broker.using(connection):
            app.where.send()

    for call in (
        app.where.send,
        in_a_transaction,
        message.get_result,
        lambda: asyncio.run(app.where.asend()),
        lambda: broker.enqueue_many([message]),
        lambda: broker.job(message),
        lambda: broker.signal(message, "go"),
        lambda: broker.set_event("go"),
        lambda: broker.control.pause("work"),
        lambda: broker.schedules.set("daily", message, cron="0 0 * * *"),
        broker.flush_all,
        broker.boot,
    ):
        with pytest.raises(ConfigurationError, match="no shard is chosen, of eu, us"):
            call()
    assert kinds(databases["eu"]) == kinds(databases["us"]) == []


def test_tasks_on_one_loop_each_keep_to_their_own_shard(deploy, urls, databases):
    app = deploy(simple)

    async def alone(shard, n):
        with app.broker.shard(shard):
            message = await app.where.asend(Decimal(n))
            answer = await message.aget_result(block=True, timeout=30_000)
            assert (await app.broker.ajob(message)).state == "done"
            return answer

    async def in_a_transaction(shard, to):
        connection = await asyncpg.connect(urls[to])
        try:
            with app.broker.shard(shard):
                async with connection.transaction(), app.broker.using(connection):
                    return await app.where.asend()
        finally:
            await connection.close()

    async def main():
        asked = [(shard, n) for n in range(5) for shard in urls]
        assert await asyncio.gather(*(alone(*one) for one in asked)) == asked
        with pytest.raises(ConfigurationError, match="not to shard 'eu'"):
            await in_a_transaction("eu", to="us")
        return await in_a_transaction("us", to="us")

    assert result(app, "us", asyncio.run(main())) == ("us", 1)
    assert (len(kinds(databases["eu"])), len(kinds(databases["us"]))) == (5, 6)


def test_a_send_that_would_miss_its_shard_or_its_transaction_is_refused(deploy, urls, databases):
    app = deploy(simple, workers=())
    broker = app.broker

    def wandering():
        with broker.shard("us"):
            yield app.where.message()

    with broker.shard("us"):
        sent, in_bulk = app.where.send(), app.where.message(Decimal(2))
        broker.enqueue_many([in_bulk])
        app.where.send_with_options(after=[sent, in_bulk])
    with broker.shard("eu"):
        for to, inner, error in ("us", "eu", "not to shard 'eu'"), ("eu", "us", "shard 'us' cannot join"):
            with (
                psycopg.connect(urls[to]) as connection,
                broker.using(connection),
                broker.shard(inner),
                pytest.raises(ConfigurationError, match=error),
            ):
                app.where.send()
        for parent in (sent, [in_bulk], dramatiq.group([sent])):
            with pytest.raises(OptionError, match="which is on shard 'us'"):
                app.where.send_with_options(after=parent)
        with pytest.raises(ConfigurationError, match="enqueue_many sends to one shard"):
            broker.enqueue_many(messages := wandering())
        messages.close()
    assert (len(kinds(databases["eu"])), len(kinds(databases["us"]))) == (0, 3)


def test_a_connection_is_still_known_as_its_shards_after_a_restart(deploy, urls, databases, other_server):
    app = deploy(simple, workers=())

    def send():
        with app.broker.shard("us"), psycopg.connect(urls["us"]) as connection, app.broker.using(connection):
            app.where.send()

    send()
    other_server.stop()
    other_server.start()
    send()
    assert kinds(databases["us"]) == ["where", "where"]


def test_a_session_with_an_engine_for_each_shard_sends_on_the_current_ones(deploy, urls, databases):
    app = deploy(simple, workers=())
    engines = {
        sqlalchemy.table(name): sqlalchemy.create_engine(
            f"postgresql+psycopg:///{database.parameters['dbname']}",
            creator=partial(psycopg.connect, urls[name]),
            poolclass=sqlalchemy.NullPool,
        )
        for name, database in databases.items()
    }
    with app.broker.shard("us"), Session(binds=engines) as session, app.broker.using(session):
        app.where.send()
        session.rollback()
        app.where.send()
        session.commit()
    assert (kinds(databases["eu"]), kinds(databases["us"])) == ([], ["where"])


def test_another_shards_job_is_an_error_and_never_just_missing(deploy, databases):
    app = deploy(simple, workers=())
    broker = app.broker
    with broker.shard("us"):
        message = app.where.send()
    with broker.shard("eu"):
        for call in (
            message.get_result,
            lambda: asyncio.run(broker.aget_result(message.message_id, block=True)),
            lambda: broker.control.cancel(message.message_id),
            lambda: broker.job(message),
            lambda: broker.signal(message, "go"),
            lambda: asyncio.run(broker.asignal(message, "go")),
        ):
            with pytest.raises(NoSuchJob, match="is on shard 'us'"):
                call()
        with pytest.raises(ResultMissing):
            app.where.message().get_result()
    assert state_of(databases["us"], message) == "ready"
    with broker.shard("us"):
        assert broker.control.cancel(message) == 1


def test_a_shard_that_is_down_fails_only_its_own_calls(deploy, urls, tmp_path):
    urls["us"] = f"postgresql:///down?host={tmp_path}"
    app = deploy(simple, workers=["eu"])
    with app.broker.shard("eu"):
        with psycopg.connect(urls["eu"]) as connection, app.broker.using(connection):
            message = app.where.send()
        with pytest.raises(ResultMissing):
            app.where.message().get_result()
    assert result(app, "eu", message) == ("eu", 1)


def test_a_job_and_its_hooks_send_to_their_own_shard_unless_they_choose_another(deploy, databases):
    def define(broker, job):
        for name in ("near", "far", "hooked"):
            job(actor_name=name)(lambda: None)

        @job()
        def spread():
            broker.actors["near"].send()
            with broker.shard("us"):
                broker.actors["far"].send()

        class Forward(dramatiq.Middleware):
            def after_process_message(self, broker, message, **outcome):
                if message.actor_name == "spread":
                    with broker.shard("us"):
                        broker.actors["hooked"].send()

        broker.add_middleware(Forward())

    app = deploy(define)
    with app.broker.shard("eu"):
        app.spread.send()
    wait_until(lambda: [count_states(one) for one in databases.values()] == [{"done": 2}] * 2)
    assert (kinds(databases["eu"]), kinds(databases["us"])) == (["near", "spread"], ["far", "hooked"])


def test_steps_signals_and_children_stay_on_their_jobs_shard(deploy, urls, databases):
    def define(broker, job):
        simple(broker, job)
        where = broker.actors["where"]

        def forward() -> str:
            with broker.shard("eu"):
                return where.send().message_id

        @job()
        def saga():
            with psycopg.connect(urls["us"]) as connection, broker.using(connection):
                step.run("near", lambda: where.send().message_id)
            step.run("far", forward)
            [(shard, _)] = step.call("child", [where.message()])
            return [shard, step.wait_for("go")]

        @job()
        def astray():
            with broker.shard("eu"):
                step.call("child", [where.message()])

        @job()
        def mismatched():
            with psycopg.connect(urls["eu"]) as connection, broker.using(connection):
                step.run("write", int)

    app = deploy(define)
    with app.broker.shard("us"):
        saga, astray, mismatched = app.saga.send(), app.astray.send(), app.mismatched.send()
        wait_until(lambda: app.broker.job(saga).step == "go")
        app.broker.signal(saga, "go", 7)
    assert result(app, "us", saga) == ["us", 7]
    with pytest.raises(ResultFailure, match=r"StepError: step 'child' is inside broker.shard\('eu'\)"):
        result(app, "us", astray)
    with pytest.raises(ResultFailure, match="not to shard 'us'"):
        result(app, "us", mismatched)
    assert kinds(databases["eu"]) == ["where"]
    assert kinds(databases["us"]).count("where") == 2


def test_without_shards_a_step_on_another_databases_connection_is_refused(
    routed, start_worker, database, urls
):
    @routed()
    def blocking():
        with psycopg.connect(urls["us"]) as connection, blocking.broker.using(connection):
            step.run("write", int)

    @routed()
    async def awaiting():
        async with await psycopg.AsyncConnection.connect(urls["us"]) as connection:
            with awaiting.broker.using(connection):
                await step.arun("write", int)

    start_worker()
    for message in (blocking.send(), awaiting.send()):
        wait_for_state(database, message, "dead")
        assert [error for _, error in endings(database, message)] == ["StepError"]


def test_an_actors_schedule_ticks_on_every_shard_and_the_rest_is_each_shards_own(deploy, databases):
    def define(broker, job):
        simple(broker, job)

        @job(every=timedelta(seconds=1))
        def everywhere():
            pass

        @job()
        def once():
            pass

    app = deploy(define)
    with app.broker.shard("eu"):
        app.broker.control.pause(kind="where")
        paused = app.where.send_with_options(unique_key=1)
    with app.broker.shard("us"):
        app.broker.schedules.set("once", app.once.message(), every=timedelta(seconds=1))
        wait_for_state(databases["us"], app.where.send_with_options(unique_key=1), "done")
    wait_until(lambda: {"everywhere", "once"} <= set(kinds(databases["us"])))
    wait_until(lambda: set(kinds(databases["eu"])) == {"everywhere", "where"})
    assert state_of(databases["eu"], paused) == "ready"


def test_the_sandbox_keeps_a_test_off_every_real_shard(deploy, urls, url, tmp_path):
    urls.update(dict.fromkeys(urls, f"postgresql:///real?host={tmp_path}"))
    app = deploy(simple, workers=())
    with open_sandbox(app.broker, url) as sandbox, app.broker.shard("us"):
        with psycopg.connect(url) as connection, app.broker.using(connection):
            message = app.where.send()
        sandbox.drain()
        assert message.get_result() == ("us", 1)
    with app.broker.shard("us"):
        assert app.broker.shards.current.parameters["dbname"] == "real"


@pytest.mark.parametrize(
    ("arguments", "chosen", "error"),
    [
        ({"shards": ["postgresql://a:hunter2@b/c"]}, "eu", "shards is a dict"),
        ({"shards": {"postgresql://a:hunter2@b/c": "eu"}}, "eu", "shards is a dict"),
        ({"shards": {"eu": None}}, "eu", "shard 'eu' has no database"),
        ({"shards": {"eu": "dbname=eu"}, "url": Database("dbname=us")}, "eu", "both a URL and shards"),
        ({"shards": {"europe": "dbname=eu"}}, "eurpoe", "Did you mean 'europe'"),
        ({"shards": {"eu": "dbname=eu"}}, "postgresql://a:hunter2@b/c", "The shards are eu"),
        ({"shards": {"eu": "dbname=eu"}}, None, "The shards are eu"),
        ({}, "eu", "the broker has none"),
    ],
)
def test_a_bad_shard_is_refused_with_the_fix_and_no_password(arguments, chosen, error):
    with pytest.raises(ConfigurationError, match=error) as raised, Broker(**arguments).shard(chosen):
        pass
    assert "hunter2" not in str(raised.value)
