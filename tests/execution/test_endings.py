"""Endings that used to depend on a guess, a clock or a worker being there."""

import time
from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import OptionError
from mainline_jobs.execution.executor import ending_of
from mainline_jobs.sending import messages
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import claim_now
from tests.support import count_states, endings, job_row, wait_for_state, wait_until

DAY = timedelta(days=1)


@pytest.fixture
def sandbox(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def step(routed, ran):
    return routed(actor_name="step", max_retries=0)(lambda name, *_: ran.append(name) if name else 1 / 0)


def prune(database):
    with database.connect() as connection:
        workers.prune(connection, ["work"], timedelta(0), 1000)


@pytest.mark.parametrize(
    ("stopped", "rejected", "raised", "runs_again", "ending"),
    [
        (None, False, False, False, "done"),
        (None, False, True, True, "retry"),
        (None, True, True, False, "dead"),
        (None, False, False, True, "snoozed"),
        ("interrupted", False, False, True, "interrupted"),
        ("cancelled", True, False, False, "cancelled"),
    ],
)
def test_each_ending_has_one_name(stopped, rejected, raised, runs_again, ending):
    assert ending_of(stopped, rejected=rejected, raised=raised, runs_again=runs_again) == ending


def test_a_child_never_runs_without_a_done_parent_however_old_the_message(
    broker, database, sandbox, step, ran
):
    never_sent, discarded = (step.message(name).copy(message_timestamp=1) for name in ("unsent", None))
    broker.enqueue(discarded)
    sandbox.drain(raise_errors=False)
    broker.control.discard(discarded)
    for parent in (never_sent, discarded):
        step.send_with_options(args=["child"], after=[parent])
    sandbox.drain()
    assert (ran, count_states(database)) == ([], {"blocked": 2})


@pytest.mark.parametrize("removal", ["discard", "prune"])
def test_a_child_of_a_done_parent_goes_on_after_the_parent_is_removed(
    broker, database, sandbox, step, ran, removal
):
    parent = step.send_with_options(args=["parent"], unique_key="k")
    broker.enqueue(matched := step.message_with_options(args=["matched"], unique_key="k"))
    sandbox.drain()
    broker.control.discard(parent) if removal == "discard" else prune(database)
    assert count_states(database) == {}
    step.send_with_options(args=["child"], after=[parent.message_id, matched.message_id])
    sandbox.drain()
    assert ran == ["parent", "child"]


@pytest.mark.parametrize("between", [0, 1])
def test_a_child_never_waits_for_itself_through_a_unique_key(broker, sandbox, step, ran, between):
    chain = [step.message_with_options(args=["parent"], unique_key="k")]
    chain += [step.message_with_options(args=["between"], after=chain[:1])] * between
    child = step.message_with_options(args=["child"], unique_key="k", after=chain[-1:])
    broker.enqueue_many([child, *chain])
    sandbox.drain()
    assert ran == ["between"] * between + ["child"]


def group_of(step, *members):
    group = dramatiq.group(members)
    group.add_completion_callback(step.message("callback"))
    return group


@pytest.mark.dramatiq
def test_a_groups_member_counts_once_however_often_it_is_sent(broker, database, sandbox, step, ran):
    first, late = step.message("first"), step.message_with_options(args=["late"], delay=DAY)
    group_of(step, first, late).run()
    sandbox.drain()
    # As it was stored, with whatever the group added to it.
    [(stored,)] = database.query("SELECT message::text FROM dramatiq.job WHERE id = %s", [first.message_id])
    broker.enqueue(dramatiq.Message.decode(stored.encode()))
    sandbox.drain()
    sandbox.drain(ahead=2 * DAY)
    assert ran == ["first", "first", "late", "callback"]


@pytest.mark.dramatiq
def test_each_run_of_a_group_has_its_callback_after_its_pipelines_end(sandbox, step, ran):
    group = group_of(step, step.message("one") | step.message_with_options(args=["two"], delay=DAY))
    for _ in range(2):
        group.run()
        sandbox.drain(ahead=2 * DAY)
    assert ran == ["one", "two", "callback"] * 2


@pytest.mark.dramatiq
def test_a_nested_group_with_a_callback_is_refused(database, step):
    with pytest.raises(OptionError, match="cannot hold another group"):
        group_of(step, step.message("a"), dramatiq.group([step.message("b")])).run()
    assert count_states(database) == {}


@pytest.mark.dramatiq
def test_an_empty_group_runs_its_callback(sandbox, step, ran):
    group_of(step).run()
    sandbox.drain()
    assert ran == ["callback"]


@pytest.mark.dramatiq
def test_a_group_with_a_discarded_member_leaves_nothing_behind(broker, database, sandbox, step):
    group_of(step, member := step.message("a")).run()
    broker.control.discard(member)
    sandbox.drain()
    prune(database)
    for table in ("queue", "dependency", "duplicate"):
        assert not database.query(f"SELECT 1 FROM dramatiq.{table}"), table


@pytest.mark.dramatiq
def test_a_job_that_dies_of_three_crashes_gets_its_callbacks(
    broker, database, routed, start_either_worker, ran
):
    for name in ("failed", "exhausted"):
        routed(actor_name=name)(lambda message, about: ran.append(about))
    killer = routed(actor_name="killer", on_failure="failed", on_retry_exhausted="exhausted")(
        lambda: ran.append("ran")
    )
    sent = killer.send()
    with database.connect() as connection:
        for _ in range(3):
            claim_now(database, broker.registry.queues["work"], ["killer"], free=1)
            workers.rescue(connection, "me", judging=True, stale=timedelta(0), silent=timedelta(0))
    start_either_worker()
    wait_until(lambda: count_states(database) == {"dead": 1, "done": 2})
    assert endings(database, sent)[-1] == ("dead", "WorkerCrashed")
    assert sorted(str(about.get("type", about)) for about in ran) == [
        "WorkerCrashed",
        "{'retries': 0, 'max_retries': 24}",
    ]


def test_a_job_past_its_max_age_says_that_it_expired_and_runs_when_retried(
    broker, database, sandbox, step, ran
):
    sent = broker.enqueue(step.message_with_options(args=["old"], max_age=DAY).copy(message_timestamp=1))
    sandbox.drain(raise_errors=False)
    assert endings(database, sent) == [("dead", "Expired")]
    broker.control.retry(sent)
    sandbox.drain()
    assert ran == ["old"]


@pytest.mark.parametrize("days", [-2, 2])
def test_max_age_goes_by_the_databases_clock(database, routed, start_worker, step, ran, monkeypatch, days):
    sender = routed(actor_name="sender", max_age=DAY)(
        lambda: step.send_with_options(args=["sent"], max_age=DAY) and None
    )
    sender.send()
    now = time.time_ns
    monkeypatch.setattr(messages.clock, "behind", 0)
    monkeypatch.setattr(time, "time_ns", lambda: now() + days * 86_400 * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    monkeypatch.setattr(dramatiq.common, "time", time.time)
    worker = start_worker()
    wait_until(lambda: count_states(database) == {"done": 2})
    worker.stop()


def test_a_scheduled_job_that_is_cancelled_and_retried_goes_back_to_its_time(broker, database, step):
    sent = step.send_with_options(args=["a"], delay=7 * DAY)
    before = job_row(database, sent)
    broker.control.cancel(sent)
    broker.control.retry(sent)
    assert job_row(database, sent) == before


def test_a_keys_turn_goes_by_priority_among_the_jobs_that_can_start(
    broker, database, routed, sandbox, step, ran
):
    routed("paused", actor_name="unused")(lambda: None)
    broker.control.pause("paused")
    step.send_with_options(args=["paused"], concurrency_key="k", queue="paused", priority=-1)
    step.send_with_options(args=["idle"], concurrency_key="k", priority=10)
    broker.enqueue_many(
        step.message_with_options(args=["other"], priority=5, concurrency_key=n) for n in range(30)
    )
    step.send_with_options(args=["urgent"], concurrency_key="k")
    sandbox.drain()
    assert ran == ["urgent", *["other"] * 30, "idle"]


def test_parked_jobs_in_a_queue_that_is_then_paused_do_not_keep_the_key(
    broker, database, routed, start_worker, step
):
    routed("other", actor_name="unused")(lambda: None)
    sent = [
        step.send_with_options(args=["a"], concurrency_key="k", queue=name)
        for name in ("work", "other", "other", "work")
    ]
    database.query("UPDATE dramatiq.queue SET hold = 'key' WHERE message_id <> %s", [sent[0].message_id])
    broker.control.pause("other")
    start_worker()
    wait_for_state(database, sent[-1], "done")
