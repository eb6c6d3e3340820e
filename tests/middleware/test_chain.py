import asyncio
import contextlib
import inspect
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Retries, ShutdownNotifications, SkipMessage, TimeLimit, TimeLimitExceeded

from mainline_middleware import Chain, Snooze, Suspend, TelemetryError, current_job
from tests.middleware.support import App, spin, total, unique
from tests.support import wait_for_socket

pytestmark = pytest.mark.dramatiq


def test_a_job_knows_itself(app):
    @app.actor(max_retries=1, min_backoff=1)
    def work():
        job = current_job()
        if job.attempt == 1:
            raise ValueError
        return job.id, job.kind, job.queue, job.attempt, job.cancelled, job.scheduled_at

    before = datetime.now(UTC) - timedelta(milliseconds=1)
    message = work.send()
    app.settle(2)
    [(*fields, scheduled_at)] = app.outcomes.results
    assert fields == [message.message_id, "work", app.queue, 2, False]
    assert before <= scheduled_at <= datetime.now(UTC)
    assert current_job() is None


def test_a_job_knows_its_tenant_as_text(app):
    work = app.actor(lambda: current_job().tenant or "nobody", actor_name="work")
    for options in ({"tenant": "acme"}, {"tenant": 0}, {}):
        work.send_with_options(**options)
    app.settle(3)
    assert sorted(app.outcomes.results) == ["0", "acme", "nobody"]


def test_a_delayed_job_is_scheduled_for_the_end_of_its_delay(app):
    work = app.actor(lambda: current_job().scheduled_at, actor_name="work")
    message = work.send_with_options(delay=50)
    app.settle(1)
    assert app.outcomes.results[0].timestamp() == pytest.approx(message.options["eta"] / 1000, abs=0.001)


def test_a_job_that_the_broker_supplies_is_used(app):
    job = app.job(app.actor(lambda: current_job(), actor_name="work"), waited=100)
    assert app.run(job) is job
    assert 100 <= total("river_job_wait_seconds_sum", queue=app.queue) < 200


def test_a_second_chain_on_one_broker_counts_a_job_once(app):
    app.broker.add_middleware(Chain())
    work = app.actor(lambda: None, actor_name="work")
    message = app.job(work).message
    app.broker.emit_before("process_message", message)
    work()
    app.broker.emit_after("process_message", message)
    assert (app.count(), current_job()) == (1, None)


def test_direct_calls_are_plain_and_count_nothing(app):
    @app.actor
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    @app.actor
    def outer():
        return factorial(3)

    assert factorial(4) == 24
    with pytest.raises(SystemExit):
        app.actor(sys.exit)()
    assert app.count() is None
    factorial.send(5)
    outer.send()
    app.settle(2)
    assert sorted(app.outcomes.results) == [6, 120]
    assert app.count(kind="factorial") == app.count(kind="outer") == 1


def test_actors_declared_before_the_chain_are_wrapped_once_and_keep_their_signature():
    broker, queue = StubBroker(middleware=[]), unique()

    @dramatiq.actor(broker=broker, queue_name=queue)
    def early(a: int, *, b=2): ...

    app = App(broker)
    broker.declare_actor(early)
    app.run(app.job(early, 1))
    assert total("river_job_count_total", queue=queue) == 1
    assert str(inspect.signature(early.fn)) == "(a: int, *, b=2)"


@pytest.mark.parametrize("refusal", ["skip", "fail"])
def test_a_message_that_other_middleware_refuses_leaves_nothing_on_the_thread(app, refusal):
    work = app.actor(lambda: current_job(), actor_name="work")
    seen = []

    class Refuse(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if refusal == "skip":
                raise SkipMessage
            message.fail()

        def before_worker_thread_shutdown(self, broker, thread):
            seen.append(work())

    app.broker.add_middleware(Refuse())
    work.send()
    app.settle(1)
    app.stop()
    assert seen == [None]
    assert app.count() is None


def test_own_layers_nest_in_order_inside_metrics(app):
    def layer(name):
        return lambda job, proceed: f"{name}{app.active():.0f}({proceed(job)})"

    work = app.actor(lambda: "job", actor_name="work")
    app.chain.add_layer(layer("a"))
    app.chain.add_layer(layer("b"))
    assert app.run(app.job(work)) == "a1(b1(job))"


def test_the_prefix_renames_the_instruments():
    app = App(prefix="acme.jobs")
    app.run(app.job(app.actor(lambda: None, actor_name="work")))
    assert total("acme_jobs_job_count_total", queue=app.queue) == 1
    assert total("acme_jobs_job_duration_seconds_count", queue=app.queue) == 1
    assert app.count() is None


def test_bad_settings_are_refused():
    with pytest.raises(TelemetryError, match="cannot start a metric's name"):
        Chain(prefix="9 lives")
    with pytest.raises(ValueError, match="milliseconds"):
        Chain(time_limit=0)
    with pytest.raises(TypeError, match="not callable"):
        Chain().add_layer(None)


def test_the_chain_takes_over_from_the_stock_interrupters_and_keeps_their_settings():
    app = App(StubBroker(middleware=[TimeLimit(time_limit=20), ShutdownNotifications()]))
    app.actor(spin).send()
    app.settle(1)
    app.stop()
    assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded]
    assert app.broker.middleware[:2] == [app.chain, app.outcomes]


@pytest.fixture
def redis_socket(tmp_path_factory):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    path = tmp_path_factory.mktemp("redis") / "s"
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, cwd=path.parent, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for_socket(path)
            yield path
        finally:
            server.terminate()


def test_the_chain_works_on_redis(redis_socket):
    app = App(RedisBroker(url=f"unix://{redis_socket}", middleware=[Retries()]))
    steps = [lambda: None, spin, sys.exit]
    attempts = []

    @app.actor(min_backoff=1, max_backoff=1, time_limit=300)
    def work():
        attempts.append(current_job().attempt)
        if len(attempts) == 1:
            raise Snooze(timedelta(milliseconds=1))
        steps.pop()()

    work.send()
    app.settle(4)
    app.stop()
    assert attempts == [1, 1, 2, 3]
    assert [app.count(status=status) for status in ("snoozed", "error", "ok")] == [1, 2, 1]


def suspend(seconds):
    with contextlib.suppress(Exception):
        raise Suspend(timedelta(seconds=seconds))


async def suspend_in_task(seconds):
    suspend(seconds)


async def suspend_in_gather(seconds):
    await asyncio.gather(asyncio.sleep(0), asyncio.to_thread(suspend, seconds))


async def suspend_in_group(seconds, *others):
    async with asyncio.TaskGroup() as group:
        for coroutine in (suspend_in_task(seconds + 1), suspend_in_task(seconds), *others):
            group.create_task(coroutine)


@pytest.mark.parametrize("body", [suspend, suspend_in_task, suspend_in_gather, suspend_in_group])
def test_a_suspension_is_a_snooze_that_except_exception_cannot_swallow(app, body):
    job = app.job(app.actor(body), 5)
    with pytest.raises(dramatiq.middleware.SkipMessage):
        app.run(job)
    assert (job.ending, job.snooze) == ("snoozed", timedelta(seconds=5))
    assert app.count(status="snoozed") == 1


def test_a_failure_beside_a_suspension_is_a_failure(app):
    async def fail():
        raise KeyError

    @app.actor
    async def work():
        await suspend_in_group(5, fail())

    with pytest.raises(ExceptionGroup) as raised:
        app.run(app.job(work))
    assert [type(error) for error in raised.value.exceptions] == [KeyError]


def test_async_layers_run_in_the_task_of_async_jobs_only(app):
    seen = []

    def outer(job, proceed):
        seen.append(job.is_async)
        return proceed(job)

    def named(name):
        async def layer(job, proceed):
            seen.append((name, asyncio.current_task()))
            return await proceed(job) + 1

        return layer

    async def work(number):
        seen.append(("work", asyncio.current_task()))
        return number

    with pytest.raises(TypeError, match="add_async_layer"):
        app.chain.add_layer(named("misplaced"))
    app.chain.add_async_layer(named("first"))
    app.chain.add_async_layer(named("second"))
    app.chain.add_layer(outer)
    assert app.run(app.job(app.actor(work), 1)) == 3
    assert app.run(app.job(app.actor(lambda: 1, actor_name="plain"))) == 1
    task = seen[1][1]
    assert seen == [True, ("first", task), ("second", task), ("work", task), False]
