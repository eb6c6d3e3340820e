"""Dramatiq's ways of declaring and composing actors."""

import asyncio
import threading

import dramatiq
import pytest
from dramatiq.middleware import CurrentMessage

from mainline_jobs import ConfigurationError, MessageError, RoutingError, actor, current_job
from tests.support import Gate, count_states, endings, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq


@pytest.fixture
def add(routed):
    @routed(store_results=True, max_retries=0)
    def add(x, y):
        return x + y

    return add


def test_plain_generic_async_and_subclassed_actors_run(broker, start_either_worker):
    broker.registry.add_queue("work", budget=2)
    for kind in ("plain", "Generic", "Looked", "coroutine", "injected"):
        broker.registry.add_kind(kind, queue="work")

    @dramatiq.actor(queue_name=broker.registry.queue_for("plain"), store_results=True)
    def plain(x, *, times):
        return x * times

    class Generic(dramatiq.GenericActor):
        class Meta:
            queue_name = "work"
            store_results = True

        def perform(self, x, *, times):
            return x * times

    class Looked(dramatiq.GenericActor):
        Meta = type("Meta", (), {"actor": actor, "store_results": True})

        def perform(self, x, *, times):
            return x * times

    @actor(store_results=True)
    async def coroutine(x, *, times):
        await asyncio.sleep(0)
        return x * times

    class Injecting(dramatiq.Actor):
        def __call__(self, *args, **kwargs):
            return super().__call__(1, *args, **kwargs)

    @actor(actor_class=Injecting, store_results=True)
    def injected(one, x, *, times):
        return one * x * times

    start_either_worker()
    sent = [each.send(7, times=6) for each in (plain, Generic, Looked, coroutine, injected)]
    assert [message.get_result(block=True, timeout=30_000) for message in sent] == [42] * 5

    for each in (plain, Generic, coroutine):
        with pytest.raises(MessageError, match="Did you mean 'times'"):
            each.send(7, time=6)


def test_callbacks_get_the_message_and_the_result_or_error(database, routed, start_either_worker, add):
    calls = {}

    @routed("callbacks")
    def report(message, outcome):
        calls[message["message_id"]] = (message["args"], outcome, current_job().queue)

    @routed(max_retries=0, on_failure=report)
    def fail():
        raise ValueError("no")

    start_either_worker()
    good = add.send_with_options(args=(1, 2), on_success=report, on_failure=report)
    bad = fail.send_with_options(on_success="report")
    wait_until(lambda: count_states(database) == {"done": 3, "dead": 1})
    assert calls == {
        good.message_id: ([1, 2], 3, "callbacks"),
        bad.message_id: ([], {"type": "ValueError", "message": "no"}, "callbacks"),
    }


def test_a_pipeline_passes_each_result_on_across_queues(routed, start_either_worker, add):
    double = routed("other", actor_name="double", store_results=True)(lambda x: 2 * x)
    start_either_worker()
    restart = add.message_with_options(args=(5, 5), pipe_ignore=True, delay=10)
    pipe = (add.message(1, 2) | double.message() | add.message(4) | restart | double.message()).run()
    assert list(pipe.get_results(block=True, timeout=30_000)) == [3, 6, 10, 10, 20]
    assert pipe.completed


def test_a_pipeline_stops_at_a_dead_step(database, start_worker, add):
    start_worker()
    pipe = (add.message(1, "one") | add.message(2)).run()
    wait_for_state(database, pipe.messages[0], "dead")
    assert count_states(database) == {"dead": 1}


def test_a_step_whose_successor_cannot_be_sent_is_dead_not_done(database, routed, start_worker, add):
    unsendable = routed(actor_name="unsendable")(lambda: {1, 2})
    start_worker()
    pipe = (unsendable.message() | add.message(2)).run()
    wait_for_state(database, pipe.messages[0], "dead")
    assert endings(database, pipe.messages[0]) == [("dead", "MessageError")]


def test_steps_and_callbacks_that_cannot_take_their_arguments_are_refused_at_send(database, routed, add):
    deaf = routed(actor_name="deaf")(lambda: None)
    with pytest.raises(MessageError, match="'add' cannot be sent"):
        (add.message(1, 2) | add.message(1, 2)).run()
    with pytest.raises(MessageError, match="'deaf' cannot be sent"):
        add.send_with_options(args=(1, 2), on_success=deaf)
    assert count_states(database) == {}


@pytest.mark.parametrize("steps", [110, 700])
def test_a_pipeline_past_the_depth_limit_is_refused(add, steps):
    with pytest.raises(MessageError, match="pipe"):
        dramatiq.pipeline([add.message(0, 0), *(add.message(1) for _ in range(steps))]).run()


def test_a_groups_callback_is_sent_once_after_its_last_job(database, routed, start_either_worker, add):
    seen = []

    @routed("callbacks")
    def finished():
        seen.append(count_states(database))

    start_either_worker()
    group = dramatiq.group([*(add.message(n, n) for n in range(5)), add.message(1, 1) | add.message(1)])
    group.add_completion_callback(finished.message())
    assert list(group.run().get_results(block=True, timeout=30_000)) == [0, 2, 4, 6, 8, 3]
    wait_until(lambda: count_states(database) == {"done": 8})
    assert seen == [{"done": 7, "running": 1}]


def test_a_groups_callback_waits_for_a_dead_job(database, routed, start_worker, add):
    group = dramatiq.group([add.message(1, 1), add.message(1, "one")])
    group.add_completion_callback(add.message(0, 0))
    group.run()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 1, "dead": 1, "blocked": 1})


def test_current_message_reaches_plain_and_async_actors(broker, routed, start_either_worker):
    broker.add_middleware(CurrentMessage())

    @routed(store_results=True)
    def plain():
        message = CurrentMessage.get_current_message()
        return [message.message_id, message.options["tenant"]]

    @routed(store_results=True)
    async def coroutine():
        return plain()

    start_either_worker()
    for each in (plain, coroutine):
        sent = each.send_with_options(tenant="acme")
        assert sent.get_result(block=True, timeout=30_000) == [sent.message_id, "acme"]


def test_a_job_may_enqueue_its_own_message_with_new_arguments(broker, database, routed, start_worker):
    pages = []

    @routed()
    def crawl(page):
        pages.append(page)
        if len(pages) < 3:
            broker.enqueue(current_job().message.copy(kwargs={"page": page + 1}))

    start_worker()
    wait_for_state(database, crawl.send(page=1), "done")
    assert pages == [1, 2, 3]


def test_dramatiqs_worker_is_refused_too_few_threads_or_an_unknown_queue(broker, routed):
    routed("slow", budget=5, actor_name="slow")(lambda: None)
    routed("quick", budget=4, actor_name="quick")(lambda: None)
    with pytest.raises(ConfigurationError, match="--threads 9"):
        dramatiq.Worker(broker, worker_threads=8).start()
    with pytest.raises(RoutingError, match="Did you mean 'quick'"):
        dramatiq.Worker(broker, queues=["quikc"]).start()


def test_dramatiqs_worker_can_be_paused_with_a_job_running(broker, database, routed, monkeypatch):
    monkeypatch.setattr("dramatiq.worker.CONSUMER_RESTART_DELAY_SECS", 0)
    release = Gate()
    wait = routed(actor_name="wait")(lambda: release.wait(30) and None)
    worker = dramatiq.Worker(broker, worker_threads=2, worker_timeout=20)
    worker.start()
    try:
        first = wait.send()
        release.wait_for_jobs(1)
        pausing = threading.Thread(target=worker.pause)
        pausing.start()
        wait_until(worker.consumers["work"].paused_event.is_set)
        release.set()
        pausing.join()
        worker.resume()
        wait_for_state(database, wait.send(), "done")
        assert endings(database, first) == [("done", None)]
    finally:
        worker.stop()


def test_a_callback_gets_the_arguments_as_they_were_sent(database, routed, start_worker):
    calls = []
    report = routed(actor_name="report")(lambda message, result: calls.append(message["args"]))
    edit = routed(actor_name="edit", on_success=report)(lambda data: data.update(unencodable=object()))
    start_worker()
    edit.send({"a": 1})
    wait_until(lambda: count_states(database) == {"done": 2})
    assert calls == [[{"a": 1}]]
