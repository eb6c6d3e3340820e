import asyncio
from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest

from mainline_jobs import MessageError, OptionError, step
from tests.support import count_states, wait_for_state, wait_until

DAY = timedelta(days=1)


@pytest.fixture(params=["blocking", "awaited"])
def waiter(request, routed, ran):
    def blocking(name, days=None):
        ran.append(step.wait_for_event(name, timeout=days and days * DAY))

    async def awaited(name, days=None):
        ran.append(await step.await_for_event(name, timeout=days and days * DAY))

    return routed(actor_name="waiter")(locals()[request.param])


def test_every_job_gets_the_first_event_whether_it_waits_before_or_after(waiter, broker, jobs, ran):
    waiter.send("paid:1"), waiter.send("paid:1"), waiter.send("paid:2")
    jobs.drain()
    assert broker.set_event("paid:1", {"n": 1}) is True
    assert asyncio.run(broker.aset_event("paid:1", {"n": 2})) is False
    waiter.send("paid:1")
    assert ([run.ending for run in jobs.drain()], ran) == (["done"] * 3, [{"n": 1}] * 3)


def test_an_event_after_the_timeout_is_too_late(waiter, routed, broker, jobs):
    waiter.send("paid", 1)
    jobs.drain()
    jobs.drain(routed(actor_name="other")(lambda: None), ahead=2 * DAY)
    broker.set_event("paid")
    with pytest.raises(TimeoutError, match="no event 'paid' came in time"):
        jobs.drain()


def test_an_event_wakes_a_job_that_began_to_wait_during_its_transaction(
    waiter, broker, database, url, start_worker, ran
):
    with closing(psycopg2.connect(url)) as connection:
        with broker.using(connection):
            broker.set_event("paid", "rolled back")
            connection.rollback()
            broker.set_event("paid", "committed")
        start_worker()
        wait_for_state(database, waiter.send("paid"), "scheduled")
        wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.changed_parent"))
        connection.commit()
    wait_until(lambda: count_states(database) == {"done": 1})
    assert ran == ["committed"]


def test_an_event_is_pruned_once_its_waiters_have_had_it(waiter, broker, database, jobs, ran):
    def prune():
        database.query("SELECT dramatiq.prune('work', '0', 100)")
        return [name for (name,) in database.query("SELECT name FROM dramatiq.event")]

    waiter.send("awaited")
    jobs.drain()
    broker.set_event("awaited", 1), broker.set_event("other")
    assert prune() == ["awaited"]
    jobs.drain()
    assert (ran, prune()) == ([1], [])


def test_a_bad_event_is_refused(broker):
    with pytest.raises(MessageError, match="event 'paid' cannot be set"):
        broker.set_event("paid", object())
    with pytest.raises(OptionError, match="printable"):
        broker.set_event(None)


@pytest.mark.parametrize("awaited", [False, True])
def test_wait_for_any_takes_only_the_first_signal(routed, jobs, finish, ran, awaited):
    names = ["approve", "reject"]

    def blocking():
        ran.append([step.wait_for_any("decision", names) for _ in range(2)])
        step.wait_for_any("last", names, timeout=DAY)

    async def job():
        ran.append([await step.await_for_any("decision", names) for _ in range(2)])
        await step.await_for_any("last", names, timeout=DAY)

    message = routed(actor_name="job")(job if awaited else blocking).send()
    jobs.drain()
    jobs.signal(message, "reject", {"why": 1}), jobs.signal(message, "approve")
    assert str(finish().error) == "no signal 'approve' or 'reject' came in time"
    assert ran == [[("reject", {"why": 1}), ("approve", None)]] * 2


def test_a_signal_for_a_dead_job_is_kept_for_its_retry(routed, broker, jobs, effect, ran):
    @routed(max_retries=0)
    def job():
        effect("start", fails=1)
        ran.append(step.wait_for("paid"))

    message = job.send()
    jobs.drain(raise_errors=False)
    jobs.signal(message, "paid", "early")
    assert (jobs.drain(), broker.job(message).state) == ([], "dead")
    broker.control.retry(message)
    jobs.drain()
    assert ran[-1] == "early"
