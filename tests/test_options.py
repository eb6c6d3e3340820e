import time
from datetime import UTC, datetime, timedelta

import pytest

from mainline_jobs import Broker, OptionError, Registry, actor
from tests.support import count_states, job_row, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_retires": 1}, "no send option 'max_retires'. Did you mean 'max_retries'"),
        ({"uniqueKey": "a"}, "Did you mean 'unique_key'"),
        ({"dealy": 5}, "Did you mean 'delay'"),
        ({"tenent": "a"}, "Did you mean 'tenant'"),
        ({"store_result": True}, "Did you mean 'store_results'"),
        ({"queues": "work"}, "Did you mean 'queue'"),
        (
            {"countdown": 3600},
            "no send option 'countdown', so it would have no effect. Use 'delay', with a timedelta.",
        ),
        ({"expires": 60}, "Use 'max_age'"),
        ({"unique": True}, "Use 'unique_key'"),
        ({"depends_on": []}, "Use 'after'"),
        ({"scheduled_at": "2030-01-01"}, "Use 'run_at'"),
        ({"_defer_by": 5}, "Use 'delay'"),
        ({"interval": 5}, "Use 'every' in the actor's decorator"),
        ({"cron": "* * * * *"}, "Move it to the decorator"),
        ({"delay": "5s"}, "delay is a timedelta or a number of milliseconds"),
        ({"delay": float("nan")}, "delay is a timedelta"),
        ({"delay": float("inf")}, "more than 100 years"),
        ({"delay": 5, "run_at": datetime(2030, 1, 1, tzinfo=UTC)}, "both delay and run_at"),
        ({"run_at": datetime.fromisoformat("2030-01-01")}, "with a timezone"),
        ({"run_at": HOUR}, "use delay"),
        ({"eta": datetime(2030, 1, 1, tzinfo=UTC)}, "run_at"),
        ({"time_limit": -1}, "time_limit cannot be negative"),
        ({"max_retries": -1}, "max_retries is a number"),
        ({"priority": 2**31}, "priority is a whole number"),
    ],
)
def test_a_bad_send_option_is_refused_before_the_database_is_asked(options, error):
    broker = Broker(registry=Registry())
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("work", queue="work")
    with pytest.raises(OptionError, match=error):
        actor(lambda: None, actor_name="work", broker=broker).send_with_options(**options)


def test_another_systems_option_is_refused_every_time_and_wherever_it_is_until_it_is_declared(
    routed, broker, database
):
    work = routed(actor_name="work")(lambda *result: None)
    foreign = work.message_with_options(countdown=5)
    for send in (
        lambda: broker.enqueue(foreign),
        lambda: broker.enqueue_many([foreign]),
        (work.message() | foreign).run,
    ):
        with pytest.raises(OptionError, match=r"broker.actor_options.add\('countdown'\)"):
            send()
    assert not count_states(database)
    broker.actor_options.add("countdown")
    assert broker.enqueue(foreign).options["countdown"] == 5


@pytest.mark.parametrize(
    ("name", "hint"), [("rate_limit_key", "reads it."), ("concurrency_id", "'concurrency_key'?")]
)
def test_an_option_that_nothing_declares_is_kept_and_logged_once(routed, caplog, name, hint):
    work = routed(actor_name="work")(lambda: None)
    for _ in range(3):
        assert work.send_with_options(**{name: 5, "_private": 1}, max_retries=1).options[name] == 5
    [line] = caplog.messages
    assert repr(name) in line
    assert line.endswith(hint)


def test_every_way_to_give_a_delay_waits_in_the_jobs_own_queue(broker, database, routed):
    work = routed(actor_name="work")(lambda: None)
    broker.enqueue_many([in_bulk := work.message_with_options(delay=HOUR)])
    for message in (
        in_bulk,
        work.send_with_options(delay=HOUR),
        work.send_with_options(delay=3_600_000),
        work.send_with_options(eta=int(time.time() * 1000) + 3_600_000),
        broker.enqueue(work.message(), delay=HOUR),
    ):
        row = job_row(database, message)
        assert (row["state"], row["queue"]) == ("scheduled", "work")
        assert abs(row["run_at"] - datetime.now(UTC) - HOUR) < timedelta(minutes=1)


def test_a_delayed_job_runs_and_never_early(database, routed, start_either_worker):
    work = routed(actor_name="work")(lambda: None)
    start_either_worker()
    wait_for_state(database, work.send_with_options(delay=200), "done")
    [(waited,)] = database.query("SELECT started_at - sent_at FROM dramatiq.job")
    assert waited >= timedelta(milliseconds=200)


def test_what_is_stored_with_another_systems_option_goes_on(routed, broker, start_worker, ran):
    work = routed(actor_name="work")(lambda name, *result: ran.append(name))
    broker.actor_options.add("countdown")
    for name in ("sent", "scheduled"):
        steps = work.message_with_options(args=[name], countdown=5) | work.message_with_options(
            args=[f"after {name}"], countdown=5
        )
        steps.run() if name == "sent" else broker.schedules.set("often", steps, every=timedelta(seconds=0.1))
    broker.actor_options.remove("countdown")
    start_worker()
    wait_until(lambda: set(ran) == {"sent", "after sent", "scheduled", "after scheduled"}, what=lambda: ran)
