"""Sends that share a unique key across transactions. test_unique.py has those that are merged at once."""

import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import psycopg
import pytest

from mainline_jobs import step
from mainline_jobs.routing import Queue
from mainline_jobs.store import sandbox as store
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import claim_now
from tests.support import count_states, job_row

HOUR = timedelta(hours=1)


@pytest.fixture
def work(routed, ran):
    @routed(store_results=True)
    def work(value=None):
        ran.append(value)
        return value

    return work


@pytest.fixture
def jobs(broker, url, work):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def connect(url):
    """A connection on which waiting for any lock is an error."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(psycopg.connect(url, options="-c lock_timeout=1"))


@pytest.fixture
def transaction(broker, connect):
    connection = connect()

    @contextmanager
    def transaction():
        with connection.transaction(), broker.using(connection):
            yield

    return transaction


def send_on(connection, actor, value=None, key="k", **options):
    with actor.broker.using(connection):
        return actor.send_with_options(args=[value], unique_key=key, **options)


def test_transactions_that_send_the_same_keys_in_either_order_never_wait(jobs, work, connect, ran):
    work.send_with_options(args=["a"], unique_key="a", delay=HOUR)
    one, other = connect(), connect()
    for connection, key in (one, "a"), (other, "b"), (one, "b"), (other, "a"):
        send_on(connection, work, key, key)
    work.send_with_options(args=["b"], unique_key="b")
    one.commit()
    other.commit()
    assert len(jobs.sent()) == 2
    jobs.drain()
    assert sorted(ran) == ["a", "b"]


def test_a_job_runs_when_due_under_overlapping_transactions_and_again_after_the_last(
    jobs, work, connect, ran
):
    older, newer = connect(), connect()
    send_on(older, work, 0)
    for n in range(1, 4):
        send_on(newer, work, n)
        older.commit()
        jobs.drain()
        assert ran == list(range(n))
        older, newer = newer, older
    older.commit()
    jobs.drain()
    assert ran == [0, 1, 2, 3]


def test_a_send_that_is_rolled_back_leaves_the_waiting_job_as_it_was(database, jobs, work, connect):
    waiting = work.send_with_options(unique_key="k", delay=HOUR, priority=5)
    send_on(connection := connect(), work, priority=1)
    connection.rollback()
    assert [(job.id, job.state, job.priority) for job in jobs.sent()] == [
        (waiting.message_id, "scheduled", 5)
    ]


def test_one_transaction_stores_one_row_for_a_key_whatever_its_savepoints(database, work, connect):
    connection = connect()
    with connection.transaction():
        with connection.transaction():
            first = send_on(connection, work, "first")
        assert send_on(connection, work, "second").message_id == first.message_id
    assert count_states(database) == {"ready": 1}


def test_the_first_send_stays_with_the_earliest_time_and_priority_even_if_it_commits_last(
    broker, database, work, connect
):
    first = send_on(slow := connect(), work, "first", delay=HOUR, priority=5)
    second = work.send_with_options(args=["second"], unique_key="k", priority=3, delay=2 * HOUR)
    broker.enqueue(third := work.message_with_options(args=["third"], unique_key="k", priority=9))
    slow.commit()
    with database.connect() as connection:
        store.release(connection, ["work"])
    assert count_states(database) == {"ready": 1}
    assert job_row(database, first)["priority"] == 3
    assert {broker.job(sent).id for sent in (first, second, third)} == {first.message_id}


def test_a_claim_folds_the_rows_whose_notes_have_not_been_read(database, work, transaction):
    for n in range(3):
        with transaction():
            work.send_with_options(args=[n], unique_key="k")
    database.query("DELETE FROM dramatiq.changed_parent")
    [row] = [row for rows in claim_now(database, Queue("work", 2), ["work"], 2) for row in rows]
    assert '"args":[0]' in row.message
    assert count_states(database) == {"running": 1}


def test_a_row_that_was_locked_is_folded_later(database, work, connect, transaction):
    for _ in range(2):
        with transaction():
            last = work.send_with_options(unique_key="k", delay=HOUR)
    locker = connect()
    locker.execute("SELECT FROM dramatiq.queue WHERE message_id = %s FOR UPDATE", [last.message_id])
    with database.connect() as connection:
        store.release(connection, ["work"])
        assert count_states(database) == {"scheduled": 2}
        locker.rollback()
        database.query("UPDATE dramatiq.changed_parent SET noted_at = now()")
        store.release(connection, ["work"])
    assert count_states(database) == {"scheduled": 1}


def test_children_and_results_go_by_any_of_a_jobs_ids(jobs, work, transaction, ran):
    work.send_with_options(args=["first"], unique_key="k", delay=HOUR)
    with transaction():
        second = work.send_with_options(args=["second"], unique_key="k", delay=HOUR, after=[work.message()])
        work.send_with_options(args=["early child"], after=[second])
    jobs.drain()
    work.send_with_options(args=["late child"], after=[second])
    jobs.drain(ahead=HOUR)
    assert ran == ["first", "early child", "late child"]
    assert second.get_result() == "first"


@pytest.mark.parametrize("choice", [{}, {"state": "ready"}], ids=["by id", "by id and state"])
def test_cancel_by_the_id_of_a_send_that_is_not_folded_yet_cancels_the_job(
    broker, database, work, transaction, choice
):
    work.send_with_options(unique_key="k")
    with transaction():
        second = work.send_with_options(unique_key="k")
    assert broker.control.cancel(second, **choice) == 1
    assert count_states(database) == {"cancelled": 1}


@pytest.mark.parametrize("commits", ["before the fold", "after the job has begun to wait"])
def test_a_signal_for_a_folded_send_reaches_the_job(broker, routed, jobs, connect, transaction, ran, commits):
    waiter = routed(actor_name="waiter")(lambda: ran.append(step.wait_for("go")))
    waiter.send_with_options(unique_key="k")
    with transaction():
        second = waiter.send_with_options(unique_key="k")
    with broker.using(signaller := connect()):
        broker.signal(second, "go", 7)
    if commits != "before the fold":
        jobs.drain()
    signaller.commit()
    jobs.drain()
    assert ran == [7]


@pytest.mark.parametrize("in_transaction", [False, True])
def test_max_age_counts_from_the_last_send(broker, database, jobs, work, transaction, ran, in_transaction):
    def send_stale(key):
        message = work.message_with_options(args=[key], unique_key=key, max_age=HOUR)
        broker.enqueue(message.copy(message_timestamp=int(time.time() - 7200) * 1000))

    for key in "renewed", "stale", "stale":
        send_stale(key)
    database.query("UPDATE dramatiq.duplicate SET sent_at = sent_at - interval '2 hours'")
    with transaction() if in_transaction else ExitStack():
        work.send_with_options(unique_key="renewed")
    jobs.drain()
    assert (ran, count_states(database)) == (["renewed"], {"done": 1, "dead": 1})


@pytest.mark.parametrize("later", [False, True])
def test_discarding_a_merged_id_whose_job_has_gone_cancels_its_children(broker, database, jobs, work, later):
    waiting = work.send_with_options(unique_key="k")
    broker.enqueue(merged := work.message_with_options(unique_key="k"))
    broker.control.discard(waiting)
    work.send_with_options(after=[merged])
    if later:
        jobs.drain()
        database.query("SELECT dramatiq.prune('work', '0', 100)")
    assert broker.control.discard(merged) == 1
    assert count_states(database) == {"cancelled": 1}
