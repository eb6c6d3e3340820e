"""Third-party Dramatiq middleware."""

import dramatiq
import pytest
from dramatiq.middleware import AsyncIO, Retries, ShutdownNotifications, SkipMessage, TimeLimit

from mainline_jobs import Broker, ConfigurationError, Registry, current_job
from mainline_middleware import Chain
from tests.support import QUICK, endings, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

HOOKS = [name for name in vars(dramatiq.Middleware) if name.startswith(("before_", "after_"))]


def middleware(**hooks):
    return type("Custom", (dramatiq.Middleware,), {k: staticmethod(v) for k, v in hooks.items()})()


def recorder(calls, label=""):
    return middleware(**{name: lambda *args, n=name, **kwargs: calls.append(label + n) for name in HOOKS})


def test_every_hook_that_has_a_meaning_here_is_called(broker, database, routed, start_worker):
    calls = []
    broker.add_middleware(recorder(calls))

    @routed(budget=1, max_retries=0)
    def end(how):
        if how != "well":
            raise SkipMessage if how == "skipped" else ValueError

    worker = start_worker()
    for how, state, expected in [
        ("well", "done", ["after_process_message", "before_ack", "after_ack"]),
        ("badly", "dead", ["after_process_message", "before_nack", "after_nack"]),
        ("skipped", "done", ["after_skip_message", "before_ack", "after_ack"]),
    ]:
        start = len(calls)
        wait_for_state(database, end.send(how), state)
        wait_until(lambda: expected[-1] in calls[start:])  # noqa: B023
        of_the_job = [name for name in calls[start:] if name.endswith(("_message", "ack"))]
        assert of_the_job == ["before_process_message", *expected]
    worker.stop()
    assert set(HOOKS) - set(calls) == {"before_delay_message", "after_declare_delay_queue"}


def test_before_hooks_run_in_order_and_after_hooks_in_reverse(broker, database, routed, start_either_worker):
    calls = []
    broker.add_middleware(recorder(calls, "b:"))
    broker.add_middleware(recorder(calls, "a:"), before=Retries)
    work = routed(actor_name="work")(lambda: None)
    start_either_worker()
    wait_for_state(database, work.send(), "done")
    assert [name[:8] for name in calls if name.endswith("process_message")] == [
        "a:before",
        "b:before",
        "b:after_",
        "a:after_",
    ]


def test_middleware_may_add_actor_options_and_write_message_options(broker, routed, start_worker):
    class Tenants(dramatiq.Middleware):
        actor_options = frozenset({"tenant"})

        def before_enqueue(self, broker, message, delay):
            message.options["tenant"] = [broker.get_actor(message.actor_name).options["tenant"], delay]

    broker.add_middleware(Tenants())
    whose = routed(actor_name="whose", tenant="acme", store_results=True)(
        lambda: current_job().message.options["tenant"]
    )
    start_worker()
    assert whose.send_with_options(delay=5).get_result(block=True, timeout=30_000) == ["acme", 5]


def test_middleware_may_skip_fail_or_put_off_a_job(broker, database, routed, start_either_worker):
    ran, put_off = [], []

    def before(broker, message):
        if message.args == ("fail",):
            message.fail()
        elif message.args == ("skip",):
            raise SkipMessage
        elif not put_off:
            put_off.append(broker.enqueue(message, delay=10))
            raise SkipMessage

    broker.add_middleware(middleware(before_process_message=before))
    work = routed(actor_name="work")(lambda how: ran.append((how, current_job().attempt)))
    start_either_worker()
    wait_for_state(database, work.send("fail"), "dead")
    wait_for_state(database, work.send("skip"), "done")
    wait_for_state(database, message := work.send("put off"), "done")
    assert ran == [("put off", 1)]
    assert endings(database, message) == [("snoozed", None), ("done", None)]


def test_a_bystanders_errors_change_no_outcome(broker, database, routed, start_either_worker):
    broker.add_middleware(middleware(**dict.fromkeys(HOOKS, lambda *args, **kwargs: 1 / 0)))
    invert = routed(actor_name="invert", store_results=True, max_retries=1, min_backoff=1)(lambda x: 1 / x)
    start_either_worker()
    assert invert.send(2).get_result(block=True, timeout=30_000) == 0.5
    wait_for_state(database, message := invert.send("two"), "dead")
    assert endings(database, message) == [("retry", "TypeError"), ("dead", "TypeError")]


def test_an_apps_retries_takes_the_place_of_ours(broker, database, routed, start_worker):
    broker.add_middleware(Retries(max_retries=2, min_backoff=1))
    failing = routed(actor_name="failing")(lambda: 1 / 0)
    start_worker()
    wait_for_state(database, message := failing.send(), "dead")
    assert [ending for ending, _ in endings(database, message)] == ["retry", "retry", "dead"]


class TestWithAListOfMiddleware:
    @pytest.fixture
    def broker(self, url):
        listed = [AsyncIO(), TimeLimit(time_limit=20), ShutdownNotifications()]
        broker = Broker(url, registry=Registry(), middleware=listed, timings=QUICK)
        yield broker
        broker.close()

    def test_its_time_limit_applies_and_without_retries_a_failure_is_dead(
        self, database, routed, start_worker
    ):
        @routed()
        def spin():
            while True:
                pass

        start_worker()
        wait_for_state(database, message := spin.send(), "dead")
        assert endings(database, message) == [("dead", "TimeLimitExceeded")]


def test_a_layer_is_added_to_the_brokers_own_chain(broker, routed, start_worker):
    with pytest.raises(ConfigurationError, match=r"broker\.chain\.add_layer"):
        broker.add_middleware(Chain())
    broker.chain.add_layer(lambda job, proceed: [job.kind, proceed(job)])
    answer = routed(actor_name="answer", store_results=True)(lambda: 42)
    start_worker()
    assert answer.send().get_result(block=True, timeout=30_000) == ["answer", 42]


def test_a_worker_does_not_log_a_jobs_arguments_even_at_debug(routed, start_worker, database, caplog):
    message = routed(actor_name="job")(lambda word: None).send("swordfish")
    caplog.set_level("DEBUG")
    start_worker()
    wait_for_state(database, message, "done")
    assert "Job done" in caplog.text
    assert "swordfish" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"tenant": "acme"}, {"unique_key": "one", "priority": 1}])
@pytest.mark.parametrize("asked_by", ["actor", "send"])
def test_a_job_that_returns_nothing_gets_its_callback_and_result_whatever_its_other_options(
    broker, database, routed, start_worker, options, asked_by
):
    followed = []
    routed(actor_name="follow")(lambda message, result: followed.append(message["message_id"]))

    def send(name, **asked):
        of_actor, of_send = (asked, {}) if asked_by == "actor" else ({}, asked)
        return routed(actor_name=name, **of_actor)(lambda: None).send_with_options(**of_send, **options)

    called_back, stored = send("called_back", on_success="follow"), send("stored", store_results=True)
    start_worker()
    wait_until(lambda: followed == [called_back.message_id])
    wait_for_state(database, stored, "done")
    assert stored.get_result(backend=broker.backend) is None
