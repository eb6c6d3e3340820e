import json
import threading
import time
from dataclasses import asdict
from datetime import timedelta
from decimal import Decimal

import pytest
from dramatiq.results import ResultFailure, ResultMissing

from mainline_jobs import DatabaseError, OptionError, current_job, step
from tests.support import count_states, state_of, wait_for_state, wait_until

DAY = timedelta(days=1)


@pytest.fixture
def child(routed, ran):
    @routed("children", max_retries=0)
    def child(n) -> Decimal | None:
        ran.append(n)
        if n < 0 and ran.count(n) == 1:
            raise ValueError("negative")
        return Decimal(n) if n else None

    return child


def test_calls_nest_within_a_budget_of_one(routed, database, start_either_worker, ran):
    @routed(budget=1)
    def fib(n):
        ran.append(current_job().tenant)
        return n if n < 2 else sum(step.call("parts", [fib.message(n - 1), fib.message(n - 2)]))

    @routed()
    def top():
        ran.append(step.call("none", []) + step.call("fib", (fib.message(n) for n in (5, 1, 3))))

    start_either_worker()
    wait_for_state(database, top.send_with_options(tenant="acme"), "done")
    assert ran.pop() == [5, 1, 2]
    assert set(ran) == {"acme"}
    assert count_states(database) == {"done": 1 + 15 + 1 + 5}


def test_every_way_of_failing_is_returned_in_its_place(routed, broker, jobs, child):
    seen = []
    messages = [child.message(n) for n in (1, -1, 2, 3, 0)]

    @routed()
    def parent():
        results = step.call("all", messages, return_exceptions=True)
        seen.append([getattr(result, "orig_exc_type", result) for result in results])
        step.sleep("again", DAY)

    message = parent.send()
    jobs.drain(parent)
    assert (broker.job(message).state, broker.job(message).children) == ("blocked", {"ready": 5})
    broker.control.cancel(messages[2])
    broker.control.discard(messages[3])
    jobs.drain(raise_errors=False)
    assert broker.job(message).children == {"done": 2, "dead": 1, "cancelled": 1, "discarded": 1}
    broker.control.retry(messages[1])
    jobs.drain(ahead=DAY)
    assert seen == [[Decimal(1), "ValueError", "Cancelled", "Discarded", None]] * 2


@pytest.mark.parametrize("action", ["cancel", "discard"])
def test_an_operator_ending_the_last_child_wakes_the_parent(
    routed, broker, database, start_worker, child, action
):
    only = child.message(1)

    @routed(max_retries=0)
    def parent():
        step.call("one", [only])

    start_worker("work")
    wait_for_state(database, message := parent.send(), "blocked")
    getattr(broker.control, action)(only)
    wait_for_state(database, message, "dead")
    assert broker.job(message).error_type == "ResultFailure"


def test_a_dead_child_raises_until_it_is_retried(routed, broker, jobs, child, ran):
    messages = [child.message(1), child.message(-1)]

    @routed(max_retries=0, store_results=True)
    def parent():
        return list(map(int, step.call("all", messages)))

    message = parent.send()
    error = jobs.drain(raise_errors=False)[-1].error
    assert isinstance(error, ResultFailure)
    assert (error.orig_exc_type, error.orig_exc_msg) == ("ValueError", "negative")
    broker.control.retry(messages[1])
    broker.control.retry(message)
    jobs.drain(parent)
    assert broker.job(message).state == "blocked"
    jobs.drain()
    assert (broker.job(message).result, ran) == ([1, -1], [1, -1, -1])


def test_a_failure_that_the_job_has_gone_on_from_stays(routed, broker, jobs, child):
    only, seen = child.message(-1), []

    @routed()
    def parent():
        try:
            step.call("one", [only])
        except ResultFailure:
            seen.append("failed")
        step.sleep("on", DAY)

    parent.send()
    jobs.drain(raise_errors=False)
    broker.control.retry(only)
    jobs.drain(ahead=DAY)
    assert seen == ["failed", "failed"]


def test_results_outlive_their_jobs_and_are_for_the_parent_alone(
    routed, broker, database, jobs, child, caplog
):
    only, seen = child.message(7), []

    @routed()
    def parent():
        seen.append(step.call("one", [only]))

    parent.send()
    jobs.drain(parent), jobs.drain(child)
    with pytest.raises(ResultMissing):
        only.get_result()
    database.query("SELECT dramatiq.prune('children', '0', 100)")
    assert state_of(database, only) is None
    jobs.drain()
    assert seen == [[Decimal(7)]]
    assert "discarded" not in caplog.text


def test_cancelling_a_parent_cancels_its_unfinished_descendants(routed, broker, database, jobs, child):
    @routed()
    def parent(depth):
        step.call("down", [parent.message(depth - 1) if depth else child.message(1)])

    message = parent.send(2)
    jobs.drain(parent)
    assert broker.control.cancel(message) == 1
    assert [run.ending for run in jobs.drain()] == ["cancelled"] * 3
    assert count_states(database) == {"cancelled": 4}


def test_retrying_a_cancelled_parent_brings_back_its_descendants(routed, broker, database, jobs, child, ran):
    @routed(max_retries=0)
    def parent(depth):
        step.call("down", [parent.message(depth - 1) if depth else child.message(1)])

    message = parent.send(2)
    for _ in range(2):
        jobs.drain(parent)
        broker.control.cancel(message)
        jobs.drain()
        assert broker.control.retry(message) == 1
        assert "cancelled" not in count_states(database)
    jobs.drain()
    assert (count_states(database), ran) == ({"done": 4}, [1])


def test_only_children_that_were_cancelled_with_their_parent_come_back_with_it(
    routed, broker, database, jobs, child
):
    done, before, since, along = (child.message(n) for n in range(4))
    later = child.message_with_options(args=[4], delay=DAY)
    parent = routed(actor_name="parent")(lambda: step.call("all", [done, before, since, along, later]))
    message = parent.send()
    jobs.drain(parent)
    database.query("UPDATE dramatiq.queue SET state = 'done' WHERE message_id = %s", [done.message_id])
    broker.control.cancel(before)
    broker.control.cancel(message)
    broker.control.retry(since)
    broker.control.cancel(since)
    broker.control.retry(message, later)
    states = [state_of(database, one) for one in (done, before, since, along, later)]
    assert states == ["done", "cancelled", "cancelled", "ready", "scheduled"]


def test_a_child_that_is_still_stopping_when_its_parent_is_retried_comes_back_too(
    routed, broker, database, start_worker, child, ran
):
    may_stop = threading.Event()

    @routed("children", max_retries=0)
    def slow():
        try:
            ran.append("started")
            while not may_stop.is_set():
                time.sleep(0.01)
        finally:
            ran.append("stopping")
            may_stop.wait(30)

    # The sibling keeps the parent asleep, so it is not the parent's next run that brings the child back.
    children = [first := slow.message(), child.message_with_options(args=[0], after=[first])]
    message = routed(actor_name="parent", max_retries=0)(lambda: step.call("two", children)).send()
    start_worker()
    wait_for_state(database, message, "blocked")
    wait_until(lambda: ran)
    broker.control.cancel(message)
    wait_until(lambda: "stopping" in ran)
    wait_for_state(database, message, "cancelled")
    broker.control.retry(message)
    may_stop.set()
    wait_until(lambda: count_states(database) == {"done": 3}, what=lambda: count_states(database))
    assert ran == ["started", "stopping"] * 2 + [0]


def test_children_that_come_back_keep_their_order(routed, broker, jobs, child, ran):
    message = routed(actor_name="parent")(lambda: step.call("all", map(child.message, range(200)))).send()
    jobs.drain("parent")
    broker.control.cancel(message)
    broker.control.retry(message)
    jobs.drain()
    assert ran == list(range(200))


def test_a_cancel_just_before_a_call_is_reached_again_is_not_the_calls_result(
    routed, broker, database, jobs, child, ran
):
    @routed(max_retries=0)
    def parent():
        if ran == ["again"]:
            ran.append("cancelled")
            broker.control.cancel(current_job().id)
        ran.append(step.call("all", [child.message(1)], return_exceptions=True))

    message = parent.send()
    jobs.drain("parent")
    ran.append("again")
    database.query("UPDATE dramatiq.queue SET hold = NULL WHERE kind = 'parent'")
    jobs.drain("parent")
    assert state_of(database, message) == "cancelled"
    broker.control.retry(message)
    jobs.drain()
    assert ran == ["again", "cancelled", 1, [1]]


def test_a_job_that_may_be_somebody_elses_cannot_be_called(routed, jobs, child):
    @routed(max_retries=0)
    def parent(keyed):
        step.call("one", [child.message_with_options(args=[1], unique_key="k") if keyed else child.send(1)])

    parent.send(True)
    with pytest.raises(OptionError, match="unique_key"):
        jobs.drain(parent)
    parent.send(False)
    with pytest.raises(DatabaseError, match="has been sent already"):
        jobs.drain(parent)


def test_a_parents_status_can_be_served_as_json(routed, broker, jobs, child):
    @routed()
    def parent():
        current_job().progress(1, 2)
        step.call("all", [child.message(1), child.message(2)])

    message = parent.send()
    jobs.drain(parent)
    served = json.loads(json.dumps(asdict(broker.job(message))))
    assert (served["children"], served["progress"]["total"]) == ({"ready": 2}, 2)


def test_a_call_refuses_the_same_message_twice(routed, database, jobs, child):
    routed(actor_name="parent")(lambda: step.call("all", [child.message(1)] * 2)).send()
    with pytest.raises(OptionError, match="step 'all' was given the same message of 'child' twice"):
        jobs.drain()


def test_discarding_a_parent_cancels_its_unfinished_children(routed, database, jobs, child):
    parent = routed(actor_name="parent")(lambda: step.call("all", [child.message(1), child.message(2)]))
    message = parent.send()
    jobs.drain(parent)
    database.query("SELECT dramatiq.discard(%s::uuid[])", [[message.message_id]])
    assert count_states(database) == {"cancelled": 2}


@pytest.mark.parametrize("awaited", [False, True])
def test_a_replay_takes_a_fixed_number_of_round_trips(routed, broker, jobs, child, monkeypatch, awaited):
    def blocking():
        for n in range(12):
            trips.append(0)
            step.call("one", [child.message(n)])

    async def job():
        for n in range(12):
            trips.append(0)
            await step.acall("one", [child.message(n)])

    def counted(*args, query=broker.database.query, **kwargs):
        trips[-1] += 1
        return query(*args, **kwargs)

    trips = []
    routed(actor_name="job")(job if awaited else blocking).send()
    monkeypatch.setattr(broker.database, "query", counted)
    assert jobs.drain()[-1].ending == "done"
    assert trips[-11:-1] == [0] * 10  # In the last run: all but the load, and the call that has just ended.
