"""Merged sends, while another connection is part of the way through its own work."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import psycopg
import pytest

from mainline_jobs import step
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, wait_until

HOUR = timedelta(hours=1)
RELEASE = "SELECT dramatiq.release_held(%s, '-infinity')"


@pytest.fixture
def work(routed):
    return routed(actor_name="work", store_results=True, result_ttl=HOUR)(lambda value=None: value)


@pytest.fixture
def jobs(broker, url, work):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def connect(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(psycopg.connect(url))


@pytest.mark.parametrize("level", ["REPEATABLE_READ", "SERIALIZABLE"])
@pytest.mark.parametrize("keys", ["abcd", "abba"], ids=["different keys", "the same keys"])
def test_sends_do_not_make_stricter_transactions_conflict(broker, jobs, work, connect, level, keys):
    work.send_with_options(unique_key="a")
    connections = connect(), connect()
    for connection in connections:
        connection.isolation_level = psycopg.IsolationLevel[level]
    for connection, key in zip(connections * 2, keys, strict=True):
        with broker.using(connection):
            work.send_with_options(unique_key=key)
            broker.enqueue_many([work.message_with_options(unique_key=key) for _ in range(2)])
    for connection in connections:
        connection.commit()
    assert len(jobs.sent()) == len(set(keys))


@pytest.mark.parametrize("during", ["the fold", "the reading of another signal's note"])
def test_a_signal_that_commits_while_others_are_passed_on_is_not_lost(
    broker, database, routed, jobs, connect, ran, during
):
    waiter = routed(actor_name="waiter")(lambda: ran.extend([step.wait_for("early"), step.wait_for("late")]))
    waiter.send_with_options(unique_key="k")
    early, late, blocker, worker = (connect() for _ in range(4))
    with broker.using(early):
        second = waiter.send_with_options(unique_key="k")
        early.commit()
        broker.signal(second, "early", 1)
    with broker.using(late):
        broker.signal(second, "late", 2)
    if during != "the fold":
        database.query(RELEASE, ["work"])
    early.commit()

    # The worker stops at the early signal's row, in a statement that cannot see the late one.
    blocker.execute("SELECT FROM dramatiq.signal FOR UPDATE")
    with ThreadPoolExecutor() as pool:
        released = pool.submit(worker.execute, RELEASE, ["work"])
        wait_until(lambda: database.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        late.commit()
        blocker.rollback()
        released.result()
    worker.commit()
    jobs.drain()
    assert ran == [1, 2]


def test_two_queues_that_follow_merged_parents_at_once_make_no_cycle(
    broker, database, routed, jobs, work, connect
):
    other = routed("other", actor_name="other")(lambda: None)
    later_work, later_other = (actor.message_with_options(unique_key="k") for actor in (work, other))
    work.send_with_options(unique_key="k", after=[later_other])
    other.send_with_options(unique_key="k", after=[later_work])
    broker.enqueue_many([later_work, later_other])
    workers = {"work": connect(), "other": connect()}
    for queue, worker in workers.items():
        worker.execute(RELEASE, [queue])
    for worker in workers.values():
        worker.commit()
    jobs.drain()
    assert count_states(database) == {"done": 2}


def test_a_merged_id_gives_the_result_for_as_long_as_the_job_does(broker, database, jobs, work):
    first = work.send_with_options(args=["first"], unique_key="k")
    broker.enqueue(merged := work.message_with_options(unique_key="k"))
    jobs.drain()
    database.query("SELECT dramatiq.prune('work', '0', 100)")
    assert first.get_result() == merged.get_result() == "first"


def test_a_change_reaches_a_job_that_was_folded_after_its_id_was_looked_up(broker, database, work, connect):
    """The last release's processes look up no ids at all."""
    work.send_with_options(unique_key="k", delay=HOUR)
    with broker.using(connection := connect()):
        merged = work.send_with_options(unique_key="k")
    connection.commit()
    database.query(RELEASE, ["work"])
    for change in "cancel(%s)", "retry(%s)", "move(%s, 'other')", "discard(%s)":
        assert database.query(f"SELECT dramatiq.{change}", [f"{{{merged.message_id}}}"]) == [(1,)], change
    assert count_states(database) == {}


def test_a_merged_id_that_pruning_has_locked_follows_its_job_through_a_fold(broker, database, work, connect):
    with broker.using(slow := connect()):
        first = work.send_with_options(unique_key="k", delay=HOUR)
    work.send_with_options(unique_key="k", delay=HOUR)
    broker.enqueue(merged := work.message_with_options(unique_key="k"), delay=HOUR)
    slow.commit()
    (pruner := connect()).execute("SELECT dramatiq.prune('work', '0', 100)")
    database.query(RELEASE, ["work"])
    pruner.commit()
    database.query("UPDATE dramatiq.changed_parent SET noted_at = now()")
    database.query(RELEASE, ["work"])
    assert broker.job(merged).id == first.message_id
