import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from mainline_jobs import Broker, OptionError, Registry, actor, current_job
from tests.support import count_states, job_row, state_of, wait_for_state, wait_until


def test_jobs_start_by_priority_across_kinds_and_the_actors_is_the_default(broker, routed, start_worker):
    ran = []
    urgent = routed(budget=1, actor_name="urgent", priority=-5)(lambda name: ran.append(name))
    plain = routed(actor_name="plain")(lambda name: ran.append(name))
    plain.send("0, first")
    urgent.send_with_options(args=["10"], priority=10)
    urgent.send_with_options(args=["0, second"], priority=0)
    urgent.send("-5")
    broker.enqueue_many([plain.message("0, third"), plain.message_with_options(args=["-9"], priority=-9)])
    start_worker()
    wait_until(lambda: len(ran) == 6)
    assert ran == ["-9", "-5", "0, first", "0, second", "0, third", "10"]


def test_due_jobs_start_in_order_of_run_at_however_they_were_sent(broker, routed, start_worker):
    ran = []
    work = routed(budget=1, actor_name="work")(lambda: ran.append(current_job().scheduled_at))
    times = [datetime(2020, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")) + timedelta(minutes=n) for n in range(30)]
    broker.enqueue_many(work.message_with_options(run_at=at) for at in random.Random(1).sample(times, 30))
    start_worker()
    wait_until(lambda: len(ran) == 30)
    assert ran == times


def test_an_urgent_job_overtakes_a_backlog_that_is_being_worked_on(broker, database, routed, start_worker):
    @routed(budget=1)
    def work(n):
        database.query("SELECT pg_sleep(0.01)")
        if n == 5:
            urgent.append(work.send_with_options(args=[-1], priority=-1))

    urgent = []
    broker.enqueue_many(work.message(n) for n in range(5000))
    start_worker()
    wait_for_state(database, wait_until(lambda: urgent)[0], "done")
    assert count_states(database)["ready"] > 4000


def test_a_job_never_starts_before_its_run_at_whatever_its_priority(database, routed, start_worker):
    work = routed(actor_name="work")(lambda: None)
    start_worker()
    never = work.send_with_options(run_at=datetime(9999, 1, 1, tzinfo=UTC), priority=-1)
    [(soon,)] = database.query("SELECT now() + '0.3 seconds'")
    message = work.send_with_options(run_at=soon)
    wait_for_state(database, message, "done")
    assert job_row(database, message)["started_at"] >= soon == job_row(database, message)["scheduled_at"]
    assert state_of(database, never) == "scheduled"


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"runat": None}, "Did you mean 'run_at'"),
        ({"run_at": "tomorrow"}, "run_at is a datetime with a timezone"),
        ({"run_at": 1_900_000_000}, "run_at is a datetime with a timezone"),
        ({"prority": 1}, "Did you mean 'priority'"),
        ({"priority": "high"}, "priority is a whole number"),
        ({"priority": 1.5}, "priority is a whole number"),
        ({"kwarg": {}}, "Did you mean 'kwargs'"),
    ],
)
def test_a_bad_time_or_priority_is_refused_at_send_with_its_fix(options, fix):
    broker = Broker(registry=Registry())
    broker.registry.add_queue("work", budget=1)
    broker.registry.add_kind("work", queue="work")
    with pytest.raises(OptionError, match=fix):
        actor(lambda: None, actor_name="work", broker=broker).send_with_options(**options)
