import random
from dataclasses import replace
from datetime import timedelta

import dramatiq
import psycopg
import pytest

from mainline_jobs import OptionError
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, job_row, state_of, wait_for_state, wait_until


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def step(routed, ran, broken):
    routed("other", actor_name="unused")(lambda: None)

    @routed(max_retries=0)
    def step(name, piped=None):
        if name in broken:
            raise ValueError(name)
        ran.append(name)

    return step


@pytest.fixture
def drain(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield lambda **options: sandbox.drain(raise_errors=False, **options)


def after(step, name, *parents, **options):
    return step.send_with_options(args=[name], after=parents, **options)


def prune_all(database):
    with database.connect() as connection:
        workers.prune(connection, ["work"], timedelta(0), 1000)


@pytest.mark.parametrize("atomically", [True, False])
def test_a_graph_across_queues_runs_in_order_whatever_order_it_is_sent_in(
    broker, database, start_worker, step, ran, atomically
):
    chance = random.Random(atomically)
    parents = {n: chance.sample(range(n), min(n, chance.randrange(4))) for n in range(120)}
    messages = []
    for n, some in parents.items():
        terms = chance.choice([{}, {}, {"concurrency_key": n % 3}, {"delay": 20}, {"priority": -n}])
        queue = chance.choice(["work", "other"])
        messages.append(
            step.message_with_options(args=[n], after=[messages[p] for p in some], queue=queue, **terms)
        )
    chance.shuffle(messages)
    start_worker()
    start_worker()
    if atomically:
        broker.enqueue_many(messages)
    else:
        for message in messages:
            broker.enqueue(message)
    wait_until(lambda: count_states(database) == {"done": 120}, what=lambda: count_states(database))
    assert sorted(ran) == list(parents)
    assert all(ran.index(parent) < ran.index(n) for n, some in parents.items() for parent in some)


def test_a_child_of_a_thousand_parents_runs_once_and_last(broker, database, start_worker, step, ran):
    parents = [step.message(n) for n in range(1000)]
    child = step.message_with_options(args=["child"], after=parents, queue="other")
    for _ in range(3):
        start_worker()
    broker.enqueue_many([child, *parents])
    wait_until(lambda: count_states(database) == {"done": 1001})
    assert (len(ran), ran[-1]) == (1001, "child")


def test_a_parent_counts_whether_it_finished_before_or_after_the_send(database, step, ran, drain):
    early = step.send("early")
    drain()
    late = step.send_with_options(args=["late"], delay=timedelta(hours=1))
    child = after(step, "child", early, late, early.message_id)
    drain()
    assert state_of(database, child) == "blocked"
    drain(ahead=timedelta(hours=1))
    assert ran == ["early", "late", "child"]


def test_a_child_also_waits_for_its_own_delay(database, step, drain):
    child = after(step, "child", step.send("parent"), delay=timedelta(hours=1))
    drain()
    assert state_of(database, child) == "scheduled"


def test_children_of_a_dead_parent_stay_blocked_and_go_on_when_it_is_retried(
    broker, database, step, ran, broken, drain
):
    broken.add("parent")
    parent = step.send("parent")
    child = after(step, "child", parent, step.send("sibling"))
    after(step, "grandchild", child)
    drain()
    prune_all(database)
    assert count_states(database) == {"dead": 1, "blocked": 2}
    assert job_row(database, child)["hold"] == "parents"
    broken.clear()
    broker.control.retry(parent)
    drain()
    assert ran == ["sibling", "parent", "child", "grandchild"]


def test_pruning_keeps_a_parent_until_its_children_have_seen_how_it_ended(broker, database, step, ran, drain):
    done = step.send("done")
    drain()
    cancelled = step.send("cancelled")
    broker.control.cancel(cancelled)
    after(step, "first", done)
    after(step, "second", cancelled)
    prune_all(database)
    drain()
    prune_all(database)
    assert count_states(database) == {"cancelled": 1, "blocked": 1}
    broker.control.retry(cancelled)
    drain()
    assert ran == ["done", "first", "cancelled", "second"]


def test_a_child_sent_after_its_parent_was_pruned_runs(broker, database, step, ran, drain):
    parent = step.send("parent")
    drain()
    prune_all(database)
    assert count_states(database) == {}
    long_ago = parent.message_timestamp - broker.timings.keep // timedelta(milliseconds=1) - 1000
    after(step, "child", replace(parent, message_timestamp=long_ago))
    drain()
    assert ran == ["parent", "child"]


@pytest.mark.parametrize("sent", [True, False], ids=["waiting", "never-sent"])
def test_discarding_a_parent_cancels_its_child_which_can_be_retried_without_it(
    broker, database, step, ran, drain, sent
):
    parent = step.message_with_options(args=["parent"], delay=timedelta(hours=1))
    child = after(step, "child", broker.enqueue(parent) if sent else parent)
    drain()
    assert broker.control.discard(parent) == 1
    drain()
    assert count_states(database) == {"cancelled": 1}
    broker.control.retry(child)
    drain()
    assert ran == ["child"]


def test_a_blocked_child_keeps_its_parents_when_it_is_cancelled_retried_and_moved(
    broker, database, step, ran, drain
):
    parent = step.message("parent")
    child = after(step, "child", parent)
    assert (broker.control.cancel(child), broker.control.retry(child)) == (1, 1)
    assert (broker.control.move(child, to="other"), broker.control.retry(child)) == (1, 0)
    drain()
    broker.enqueue(parent)
    drain()
    assert (ran, job_row(database, child)["queue"]) == (["parent", "child"], "other")


def test_a_parent_that_matched_a_unique_key_stands_for_the_waiting_job(broker, step, ran, drain):
    step.send_with_options(args=["waiting"], unique_key="k", delay=timedelta(hours=1))
    double = step.message_with_options(args=["double"], unique_key="k")
    broker.enqueue_many([step.message_with_options(args=["child"], after=[double]), double])
    drain(ahead=timedelta(hours=1))
    assert ran == ["waiting", "child"]


def test_discarding_the_job_that_a_parent_matched_cancels_the_child(broker, database, step, drain):
    waiting = step.send_with_options(args=["waiting"], unique_key="k")
    double = step.message_with_options(args=["double"], unique_key="k")
    broker.enqueue_many([double, step.message_with_options(args=["child"], after=[double])])
    assert (broker.control.discard(double), broker.control.discard(waiting)) == (1, 0)
    drain()
    assert count_states(database) == {"cancelled": 1}


def test_a_child_whose_parent_finishes_during_the_senders_transaction_runs(
    broker, database, url, start_worker, step
):
    parent = step.send("parent")
    with psycopg.connect(url) as connection, broker.using(connection):
        child = after(step, "child", parent)
        start_worker()
        wait_for_state(database, parent, "done")
    wait_for_state(database, child, "done")


@pytest.mark.dramatiq
@pytest.mark.dramatiq
def test_a_pipeline_waits_for_the_longer_of_two_delays_of_either_type(broker, url, step, ran):
    hour = timedelta(hours=1)
    with open_sandbox(broker, url) as jobs:
        for own, given in (hour, None), (None, hour), (hour, 1000), (1000, hour):
            (step.message_with_options(args=["first"], delay=own) | step.message("second")).run(delay=given)
        jobs.drain(ahead=0.9 * hour)
        assert ran == []
        jobs.drain(ahead=0.2 * hour)
    assert sorted(ran) == ["first"] * 4 + ["second"] * 4


def test_after_takes_pipelines_and_groups_and_works_on_their_steps(step, ran, drain):
    late = step.send_with_options(args=["late"], delay=timedelta(hours=1))
    pipeline = (step.message("first") | step.message_with_options(args=["second"], after=[late])).run()
    group = dramatiq.group([step.message("member"), pipeline])
    after(step, "last", group)
    step.broker.enqueue(group.children[0])
    drain(ahead=timedelta(hours=1))
    assert sorted(ran[:2]) == ["first", "member"]
    assert ran[2:] == ["late", "second", "last"]


@pytest.mark.dramatiq
def test_a_groups_callbacks_run_once_after_all_of_its_jobs_with_no_redis(database, start_worker, step, ran):
    members = [step.message_with_options(args=[n], queue=("work", "other")[n % 2]) for n in range(60)]
    group = dramatiq.group([*members, step.message("head") | step.message("tail")])
    group.add_completion_callback(step.message("callback"))
    group.add_completion_callback(step.message("callback"))
    start_worker()
    start_worker()
    group.run()
    wait_until(lambda: count_states(database) == {"done": 64})
    assert ran[62:] == ["callback", "callback"]


@pytest.mark.dramatiq
def test_a_groups_callback_waits_for_a_dead_job_to_be_retried(broker, step, ran, broken, drain):
    broken.add("b")
    group = dramatiq.group([step.message("a"), step.message("b")])
    group.add_completion_callback(step.message("callback"))
    group.run()
    drain()
    broken.clear()
    assert ran == ["a"]
    broker.control.retry(state="dead")
    drain()
    assert ran == ["a", "b", "callback"]


def test_a_bad_after_is_refused_at_send_with_its_fix(broker, database, step):
    for options, fix in [
        ({"afer": []}, "Did you mean 'after'"),
        ({"after": [step]}, "a list of messages, such as those that send returns, not of Actor"),
        ({"after": [None]}, "not of NoneType"),
        ({"after": timedelta(hours=1)}, "a list of messages"),
        ({"after": ["step"]}, "is not a job's id"),
    ]:
        with pytest.raises(OptionError, match=fix):
            step.send_with_options(args=["child"], **options)
    message = step.message("child")
    with pytest.raises(OptionError, match="after itself"):
        broker.enqueue(message.copy(options={"after": [message]}))
    assert count_states(database) == {}
