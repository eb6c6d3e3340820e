"""Async jobs hold no thread, unless something of the app's around them may block."""

import asyncio
import contextvars
import dataclasses
import logging
import threading
from dataclasses import replace
from datetime import timedelta

import dramatiq
import pytest
from dramatiq.middleware import CurrentMessage, Retries
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend

from mainline_jobs import Snooze, current_job, step
from mainline_jobs.store import Connection
from mainline_jobs.worker import threads
from mainline_middleware.coroutines import in_event_loop
from tests.faults.support import send, start, wait_for_health, wait_for_note, write
from tests.support import count_states, endings, job_row, reach_time_limit, wait_for_state, wait_until
from tests.worker.test_threads import job_threads


async def until(event):
    while not event.is_set():
        await asyncio.sleep(0.02)


def holds_thread():
    return not current_job().message.on_loop


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def test_a_thousand_async_jobs_run_at_once_on_a_few_threads(
    broker, routed, start_worker, database, ran, release
):
    @routed(budget=1000, max_retries=0)
    async def wait(n):
        ran.append(n)
        await until(release)
        if n % 10 == 0:
            raise ValueError

    broker.enqueue_many(wait.message(n) for n in range(1000))
    start_worker()
    wait_until(lambda: len(ran) == 1000)
    assert len(job_threads()) < 10
    release.set()
    wait_until(lambda: count_states(database) == {"done": 900, "dead": 100})


def test_sync_and_async_jobs_share_one_budget(broker, routed, start_worker, database):
    running, most = set(), []

    @routed(budget=4)
    def plain(n):
        running.add(n)
        threading.Event().wait(0.0005)
        most.append(len(running))
        running.remove(n)

    @routed()
    async def awaited(n):
        running.add(n)
        await asyncio.sleep(0.0005)
        most.append(len(running))
        running.remove(n)

    broker.enqueue_many((plain if n % 2 else awaited).message(n) for n in range(600))
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 600})
    assert database.query("SELECT 1 FROM dramatiq.queue WHERE ahead")
    assert max(most) == 4


class Hooked(dramatiq.Middleware):
    def after_ack(self, broker, message):
        pass


class Harmless(Hooked):
    needs_thread = False


class OnlyAtBoot(dramatiq.Middleware):
    def after_worker_thread_boot(self, broker, thread):
        pass


class OwnRetries(Retries):
    pass


class OwnEncoder(dramatiq.JSONEncoder):
    pass


class OwnActor(dramatiq.Actor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


def layer(job, proceed):
    return proceed(job)


@pytest.mark.dramatiq
def test_an_async_job_gets_a_thread_exactly_when_the_apps_code_around_it_may_block(
    broker, routed, start_worker, database, ran, monkeypatch, caplog
):
    async def look():
        ran.append(holds_thread())

    job = routed()(look)
    own = routed(actor_name="own", actor_class=OwnActor)(look)
    caplog.set_level(logging.INFO)
    start_worker()

    def gets_thread(change=lambda: None, actor=job):
        middleware, layers = list(broker.middleware), list(broker.chain.layers)
        change()
        wait_for_state(database, actor.send(), "done")
        broker.middleware, broker.chain.layers = middleware, layers
        return ran.pop()

    assert not gets_thread()
    for harmless in (Harmless(), OnlyAtBoot(), CurrentMessage(), Retries(max_retries=1)):
        assert not gets_thread(lambda one=harmless: broker.add_middleware(one))
    for blocking in (Hooked(), OwnRetries(), Results(backend=StubBackend())):
        assert gets_thread(lambda one=blocking: broker.add_middleware(one))
    assert "such as look each hold a thread, since this may block: Hooked." in caplog.text
    assert gets_thread(lambda: broker.chain.add_layer(layer))
    assert gets_thread(lambda: broker.chain.add_layer(layer, needs_thread={"look"}))
    assert not gets_thread(lambda: broker.chain.add_layer(layer, needs_thread={"another"}))
    assert not gets_thread(lambda: broker.chain.add_layer(layer, needs_thread=False))
    assert gets_thread(actor=own)
    assert gets_thread(lambda: monkeypatch.setattr(dramatiq.message, "global_encoder", OwnEncoder()))


@dataclasses.dataclass
class Checked:
    n: int

    def __post_init__(self):
        self.checks.append(in_event_loop())


def test_a_claim_is_not_left_to_a_thread_that_boots_for_another_jobs_blocking_call(
    broker, routed, start_worker, database, monkeypatch, release
):
    monkeypatch.setattr(threads, "_SLOW_BOOT", 60)
    validating, booting, go_on = threading.Event(), threading.Event(), threading.Event()

    class SlowOnceValidating(dramatiq.Middleware):
        def after_worker_thread_boot(self, broker, thread):
            if validating.is_set():
                booting.set()
                go_on.wait(30)

    def validate(_):
        validating.set()
        go_on.wait(30)

    @routed(budget=20)
    async def wait(value: Checked):
        await until(release)

    plain = routed(actor_name="plain")(lambda: None)
    broker.add_middleware(SlowOnceValidating())
    monkeypatch.setattr(Checked, "checks", [], raising=False)
    broker.enqueue_many(wait.message(Checked(n)) for n in range(9))
    monkeypatch.setattr(Checked, "__post_init__", validate)
    start_worker()
    assert booting.wait(30)
    wait_until(lambda: count_states(database) == {"running": 9})
    wait_for_state(database, message := plain.send(), "running")
    go_on.set()
    wait_for_state(database, message, "done")


def test_async_jobs_do_not_share_a_variable_that_a_boot_hook_gave_one_thread(
    broker, routed, start_worker, ran, release
):
    session = contextvars.ContextVar("session")

    class Sessions(dramatiq.Middleware):
        def after_worker_thread_boot(self, broker, thread):
            session.set(object())

    @routed(budget=5)
    async def use():
        ran.append(session.get())
        await until(release)

    broker.add_middleware(Sessions())
    broker.enqueue_many(use.message() for _ in range(5))
    start_worker()
    wait_until(lambda: len(ran) == 5)
    assert len(set(ran)) == 5


def test_a_stop_hands_back_every_async_job_and_logs_only_a_hundred(
    broker, routed, start_worker, database, ran, release, caplog
):
    @routed(budget=300)
    async def wait():
        ran.append(None)
        await until(release)

    caplog.set_level(logging.INFO)
    broker.enqueue_many(wait.message() for _ in range(300))
    worker = start_worker()
    wait_until(lambda: len(ran) == 300)
    assert worker.stop(grace=0)
    assert (count_states(database), caplog.text.count("Job handed back")) == ({"ready": 300}, 100)


def test_neither_the_database_nor_the_apps_blocking_code_is_called_on_the_loop(
    broker, routed, start_worker, database, monkeypatch, ran, caplog
):
    query, on_loop = Connection.query, {"query": [], "retry_when": [], "log": [], "validator": []}
    monkeypatch.setattr(Checked, "checks", on_loop["validator"], raising=False)

    def note(what):
        on_loop[what].append(in_event_loop())
        return True

    monkeypatch.setattr(Connection, "query", lambda *args, **kw: note("query") and query(*args, **kw))
    monkeypatch.setattr(logging.getLogger("mainline_middleware.jobs"), "filters", [lambda _: note("log")])
    caplog.set_level(logging.DEBUG, "mainline_middleware.jobs")

    @routed(retry_when=lambda *_: note("retry_when"), min_backoff=1, max_backoff=1, store_results=True)
    async def everything(value: Checked) -> Checked:
        ran.append(holds_thread())
        current_job().progress(1, 2)
        await step.arun("first", asyncio.sleep, 0)
        await step.asleep("nap", timedelta(milliseconds=10))
        await step.arun("flaky", lambda: 1 / (current_job().attempt - 1))
        return value

    @routed(max_age=1)
    async def stale():
        pass

    expired, message = stale.send_with_options(unique_key=1, delay=20), everything.send(Checked(1))
    start_worker()
    wait_for_state(database, message, "done")
    wait_for_state(database, expired, "dead")
    assert {what: set(calls) for what, calls in on_loop.items()} == {what: {False} for what in on_loop}
    assert set(ran) == {False}


def test_a_retry_when_that_hangs_holds_up_no_other_job(broker, routed, start_worker, database, ran, release):
    def retry_when(retries, error):
        ran.append(error)
        return error.args[0] and not release.wait(30)

    @routed(budget=20, retry_when=retry_when)
    async def fail(hang):
        raise ValueError(hang)

    broker.enqueue_many(fail.message(True) for _ in range(12))
    start_worker()
    wait_until(lambda: len(ran) == 12)
    wait_for_state(database, fail.send(False), "dead")


@pytest.mark.dramatiq
def test_a_hook_that_needs_no_thread_sees_the_error_and_can_reset_its_variable(
    broker, routed, start_worker, database, ran
):
    request = contextvars.ContextVar("request", default=None)

    class Carry(dramatiq.Middleware):
        needs_thread = False

        def before_process_message(self, broker, message):
            message.token = request.set(message.args[0])

        def after_process_message(self, broker, message, *, result=None, exception=None):
            request.reset(message.token)
            ran.append((request.get(), message.options.get("traceback", "").splitlines()[-1:]))

    broker.add_middleware(Carry(), before=Retries)

    @routed(max_retries=0)
    async def fail(name):
        raise ValueError(request.get(), holds_thread())

    message = fail.send("a")
    start_worker()
    wait_for_state(database, message, "dead")
    assert ran == [(None, ["ValueError: ('a', False)"])]


@pytest.mark.dramatiq
def test_results_pipelines_callbacks_and_snoozes_work_without_a_thread(routed, start_worker, database, ran):
    @routed()
    async def report(message, result):
        ran.append(result)

    @routed(store_results=True, on_success="report")
    async def double(n):
        if n not in ran:
            ran.append(n)
            raise Snooze(timedelta(0))
        return -1 if holds_thread() else 2 * n

    start_worker()
    assert (double.message(1) | double.message()).run().get_result(block=True, timeout=30_000) == 4
    wait_until(lambda: 4 in ran)


def test_a_time_limit_a_cancel_and_a_shutdown_each_end_a_job_that_holds_no_thread(
    broker, routed, start_worker, database, ran
):
    @routed(budget=3, max_retries=0)
    async def hang(too_long=False):
        ran.append(holds_thread())
        if too_long:
            reach_time_limit()
        await asyncio.sleep(60)

    late, cancelled, stopped = hang.send(too_long=True), hang.send(), hang.send()
    worker = start_worker()
    wait_until(lambda: ran == [False] * 3)
    broker.control.cancel(cancelled.message_id)
    wait_for_state(database, cancelled, "cancelled")
    wait_for_state(database, late, "dead")
    assert worker.stop(grace=0)
    assert endings(database, late) == [("dead", "TimeLimitExceeded")]
    assert endings(database, stopped) == [("interrupted", None)]


def test_a_job_that_blocks_the_loop_holds_up_only_async_jobs_and_stalls_no_group(
    broker, routed, start_worker, database, ran, release
):
    broker.timings = replace(broker.timings, unhealthy=timedelta(seconds=0.4))

    @routed("blocking")
    async def block():
        ran.append("blocked")
        release.wait(30)

    @routed()
    async def awaited():
        pass

    plain = routed(actor_name="plain")(lambda: None)
    block.send()
    start_worker("blocking")
    wait_until(lambda: ran)
    worker = start_worker("work")
    wait_for_state(database, waiting := awaited.send(), "running")
    for _ in range(3):
        wait_for_state(database, plain.send_with_options(delay=300), "done")
        assert worker.review() is None
    assert worker.stop(grace=30)
    assert (job_row(database, waiting)["state"], endings(database, waiting)) == ("ready", [])


def test_a_loop_that_no_job_is_answerable_for_blocking_gets_its_process_replaced(app):
    source = """
    @job()
    async def litter():
        asyncio.get_running_loop().call_later(0.05, lambda: (note("blocked"), wait_for("never")))

    @job()
    async def awaited():
        pass
    """
    write(app, source, unhealthy=0.7)
    send(app, "litter")
    worker = start(app)
    wait_for_note(app, "blocked")
    wait_for_state(app.database, job := send(app, "awaited"), "done")
    assert (len(worker.wait_for_pids(2)), endings(app.database, job)) == (2, [("done", None)])
    wait_for_health(worker, 200, "ok")
