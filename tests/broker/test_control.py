import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest

from mainline_jobs import OptionError, RoutingError, actor, current_job
from mainline_jobs.control import Control
from mainline_jobs.store import connection
from mainline_jobs.store import control as store
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import claim_now
from tests.support import Gate, count_states, endings, job_row, state_of, wait_for_state, wait_until

HOUR = timedelta(hours=1)


@pytest.fixture
def finish():
    event = Gate()
    yield event
    event.set()


@pytest.fixture
def work(routed, finish):
    @routed(budget=2, min_backoff=HOUR, throws=KeyError)
    def work(how="return"):
        while how == "wait" and not finish.wait(0.01):
            pass
        if how in ("retry", "die"):
            raise ValueError if how == "retry" else KeyError

    return work


@pytest.fixture
def other(routed, work):
    return routed("other", actor_name="other")(lambda: None)


@pytest.fixture
def jobs(broker, url, work, other):
    """A job in each state but running, by its state."""
    with open_sandbox(broker, url) as sandbox:
        jobs = {"done": work.send(), "dead": work.send("die"), "retrying": work.send("retry")}
        sandbox.drain(raise_errors=False)
    jobs |= {"ready": work.send(), "cancelled": work.send(), "scheduled": work.send_with_options(delay=HOUR)}
    jobs["blocked"] = work.send_with_options(after=[work.message()])
    broker.control.cancel(jobs["cancelled"])
    return jobs


def test_a_paused_queue_finishes_what_runs_and_starts_nothing_even_after_a_restart(
    broker, database, start_worker, work, other, finish
):
    worker = start_worker()
    running = work.send("wait")
    finish.wait_for_jobs(1)
    broker.control.pause("work")
    held = work.send()
    finish.set()
    wait_for_state(database, running, "done")
    worker.stop()
    start_worker()
    wait_for_state(database, other.send(), "done")
    assert state_of(database, held) == "ready"
    broker.control.resume("work")
    wait_for_state(database, held, "done")


# Makes a claim wait for an advisory lock just before it calls one of its routines.
STALL = """
DO $$ DECLARE source text := pg_get_functiondef('dramatiq.{routine}'::regproc); BEGIN
    EXECUTE regexp_replace(source, '\\mBEGIN\\M', 'BEGIN SET LOCAL lock_timeout = 0;
        PERFORM pg_advisory_xact_lock(1) WHERE EXISTS (SELECT FROM dramatiq.queue WHERE kind = ''work'');');
END $$;
SELECT pg_advisory_lock(1)
"""


@contextmanager
def claim_stalled_at(routine, broker, database, count):
    """Start a claim, and hold it for the length of the block. Gives the future of its jobs."""
    with ThreadPoolExecutor() as threads, database.connect() as holder:
        holder.query(STALL.format(routine=routine))
        claim = threads.submit(claim_now, database, broker.registry.queues["work"], ["work"], count)
        sessions = "SELECT wait_event FROM pg_stat_activity WHERE datname = current_database()"
        wait_until(lambda: ("advisory",) in database.query(sessions))
        yield claim
        holder.query("SELECT pg_advisory_unlock(1)")


@pytest.mark.parametrize("routine", ["admit", "pick", "fold_picked"])
@pytest.mark.parametrize("pause", [{"queue": "work"}, {"kind": "work"}, {"tenant": "acme"}, {"limit": "api"}])
def test_a_claim_that_is_under_way_takes_nothing_that_was_sent_after_a_pause(
    broker, database, routed, pause, routine
):
    broker.registry.add_limit("api", concurrency=10)
    work = routed("work", budget=2, actor_name="work", limit="api")(lambda: None)
    database.retrying(broker.publish)
    work.send_with_options(tenant="acme", unique_key="same")
    with claim_stalled_at(routine, broker, database, 2) as claim:
        broker.control.pause(**pause)
        work.send_with_options(tenant="acme", unique_key="same")
    assert not any(claim.result())
    broker.control.resume(**pause)
    assert any(claim_now(database, broker.registry.queues["work"], ["work"], 2))


@pytest.mark.parametrize(
    ("declared", "own_before", "own_after"), [(None, None, 1), (5, None, 1), (None, 5, 1), (1, 5, None)]
)
def test_a_claim_that_is_under_way_keeps_to_a_tenants_lower_limit(
    broker, database, declared, own_before, own_after
):
    broker.registry.add_queue("work", budget=8, tenant_limit=declared)
    broker.registry.add_kind("work", queue="work")
    work = actor(lambda: None, actor_name="work", broker=broker)
    database.retrying(broker.publish)
    if own_before:
        broker.control.set_tenant_limit("work", "acme", own_before)
    work.send_with_options(tenant="acme")
    with claim_stalled_at("pick", broker, database, 8):
        broker.control.set_tenant_limit("work", "acme", own_after)
        for _ in range(7):
            work.send_with_options(tenant="acme")
    claim_now(database, broker.registry.queues["work"], ["work"], 8)
    assert count_states(database) == {"running": 1, "ready": 7}


def test_a_paused_kind_holds_up_no_other_in_any_queue(broker, database, start_worker, work, other):
    broker.control.pause(kind="other")
    broker.control.pause(kind="other")
    broker.enqueue_many(other.message_with_options(queue=queue) for queue in ["work", "other"] * 50)
    start_worker()
    wait_for_state(database, work.send(), "done")
    assert count_states(database) == {"ready": 100, "done": 1}
    broker.control.resume(kind="other")
    wait_until(lambda: count_states(database) == {"done": 101})


def test_a_budget_override_applies_to_running_workers_and_new_ones_until_it_is_reset(
    broker, database, routed, start_worker, finish
):
    starts = []

    @routed(budget=2)
    def work():
        starts.append(None)
        while not finish.wait(0.01):
            pass

    def running(count, starts_so_far):
        wait_until(lambda: len(starts) >= starts_so_far)
        assert (count_states(database)["running"], len(starts)) == (count, starts_so_far)

    broker.enqueue_many(work.message() for _ in range(20))
    worker = start_worker()
    running(2, starts_so_far=2)
    broker.control.set_budget("work", 5)
    running(5, starts_so_far=5)
    broker.control.set_budget("work", 1)
    worker.stop(grace=0)
    wait_until(lambda: count_states(database) == {"ready": 20})
    start_worker()
    running(1, starts_so_far=6)
    assert database.query("SELECT count(*) FROM dramatiq.history") == [(5,)]
    broker.control.reset_budget("work")
    running(2, starts_so_far=7)


def test_a_lower_budget_lets_running_jobs_finish_and_then_holds(
    broker, database, routed, start_worker, finish
):
    at_once, running = [], set()

    @routed(budget=4)
    def work():
        running.add(current_job().id)
        at_once.append(len(running))
        finish.wait(30)
        time.sleep(0.005)
        running.remove(current_job().id)

    broker.enqueue_many(work.message() for _ in range(20))
    start_worker()
    wait_until(lambda: len(running) == 4)
    broker.control.set_budget("work", 1)
    wait_until(lambda: database.query("SELECT budget FROM dramatiq.worker") == [(1,)])
    finish.set()
    wait_until(lambda: count_states(database) == {"done": 20})
    assert at_once[4:] == [1] * 16


def test_a_running_job_is_flagged_and_interrupted_and_not_retried(broker, database, routed, start_worker):
    flags = []

    @routed()
    def work():
        try:
            flags.append(current_job().cancelled)
            while True:
                time.sleep(0.01)
        finally:
            flags.append(current_job().cancelled)

    message = work.send()
    start_worker()
    wait_until(lambda: flags)
    assert broker.control.cancel(message) == 1
    wait_for_state(database, message, "cancelled")
    assert (flags, endings(database, message)) == ([False, True], [("cancelled", None)])


def test_a_cancelled_job_that_is_not_in_python_keeps_its_key_until_it_stops(
    broker, database, routed, start_worker, finish
):
    started = []

    @routed()
    def work():
        started.append(current_job())
        finish.wait(30)
        while current_job().cancelled:  # Until the interrupt, which waits for it to leave the library.
            time.sleep(0.001)

    first, second = (work.send_with_options(concurrency_key="k") for _ in range(2))
    start_worker()
    wait_until(lambda: started)
    broker.control.cancel(first)
    wait_until(lambda: started[0].cancelled)
    assert (state_of(database, first), state_of(database, second)) == ("running", "ready")
    assert (broker.control.discard(first), broker.control.retry(first)) == (0, 0)
    finish.set()
    wait_until(lambda: count_states(database) == {"cancelled": 1, "done": 1})


def test_cancel_applies_to_every_waiting_job(broker, database, jobs):
    assert broker.control.cancel(queue="work") == 4
    assert count_states(database) == {"done": 1, "dead": 1, "cancelled": 5}


def test_retry_by_filter_leaves_next_weeks_jobs_for_next_week(broker, database, jobs):
    assert broker.control.retry(kind="work") == 3
    assert count_states(database) == {"done": 1, "ready": 4, "scheduled": 1, "blocked": 1}
    attempts = {
        state: job_row(database, jobs[state])["attempt"] for state in ("dead", "retrying", "cancelled")
    }
    assert attempts == {"dead": 2, "retrying": 2, "cancelled": 1}
    assert broker.control.retry(jobs["scheduled"], jobs["done"], jobs["blocked"]) == 1
    assert state_of(database, jobs["scheduled"]) == "ready"


def test_a_job_that_died_in_a_queue_which_is_gone_is_retried_on_its_route(broker, database, jobs):
    database.retrying(broker.publish)
    database.query("UPDATE dramatiq.queue SET queue_name = 'gone' WHERE state = 'rejected'")
    assert broker.control.retry(queue="gone", state="dead") == 1
    row = job_row(database, jobs["dead"])
    assert (row["queue"], row["state"]) == ("work", "ready")


def test_each_state_chooses_its_own_jobs_and_discard_takes_their_record(broker, database, jobs):
    for state, message in jobs.items():
        assert broker.control.discard(state=state, queue="other") == 0
        assert (broker.control.discard(state=state, kind="work"), job_row(database, message)) == (1, None)
    assert database.query("SELECT id FROM dramatiq.history UNION SELECT child FROM dramatiq.dependency") == []


def test_moved_jobs_keep_their_state_and_run_in_the_other_queue(broker, database, start_worker, jobs):
    assert broker.control.move(queue="work", to="other") == 6
    assert {state: state_of(database, message) for state, message in jobs.items()} == {s: s for s in jobs}
    start_worker("other")
    wait_for_state(database, jobs["ready"], "done")
    assert job_row(database, jobs["ready"])["queue"] == "other"


def test_a_filter_covers_more_jobs_than_one_batch(broker, database, work, other, monkeypatch):
    monkeypatch.setattr(store, "BATCH", 4)
    monkeypatch.setattr(store, "PAGE", 10)
    messages = [one.message() for one in (work, other) for _ in range(25)]
    broker.enqueue_many(messages)
    assert broker.control.cancel(kind="work") == 25
    assert broker.control.retry(*messages, str(uuid.uuid4())) == 25
    assert broker.control.cancel(*messages, queue="other") == 25
    assert count_states(database) == {"ready": 25, "cancelled": 25}


def test_a_bad_order_is_refused_with_its_fix_and_changes_nothing(broker, database, work):
    database.retrying(broker.publish)
    control, message = Control(database), work.send()
    for order, error, fix in [
        (lambda: control.pause("wrok"), RoutingError, "Did you mean 'work'"),
        (lambda: control.pause(kind="wrok"), RoutingError, "Did you mean 'work'"),
        (lambda: control.pause("a\0"), RoutingError, "is not declared"),
        (lambda: control.pause(), OptionError, "exactly one of a queue, a kind, a tenant and a limit"),
        (
            lambda: control.resume("work", kind="work"),
            OptionError,
            "exactly one of a queue, a kind, a tenant and a limit",
        ),
        (lambda: control.set_budget("work", 0), RoutingError, "to stop the queue, pause it"),
        (lambda: control.set_budget("work", 10**6), RoutingError, "from 1 to 10,000"),
        (lambda: control.cancel(), OptionError, "no jobs are chosen"),
        (lambda: control.cancel(message, "42"), OptionError, "'42' is not a job's id"),
        (lambda: control.discard(state="daed"), OptionError, "Did you mean 'dead'"),
        (lambda: control.move(message, to="nowhere"), RoutingError, "'nowhere' is not declared"),
    ]:
        with pytest.raises(error, match=fix):
            order()
    assert count_states(database) == {"ready": 1}
    assert database.query("SELECT name FROM dramatiq.paused") == []


@pytest.mark.parametrize("by_id", [True, False])
def test_a_cancel_gives_way_to_a_batch_of_outcomes_instead_of_deadlocking(
    broker, database, work, monkeypatch, by_id
):
    codes, error_for = [], connection.error_for
    monkeypatch.setattr(
        connection,
        "error_for",
        lambda code, *rest, **more: codes.append(code) or error_for(code, *rest, **more),
    )
    first, last = sorted(work.send().message_id for _ in range(2))
    claim_now(database, broker.registry.queues["work"], ["work"], free=2)
    finish = """
        SELECT dramatiq.finish_plain('work', ARRAY[message_id], ARRAY[claim], '{0}', '{0}')
        FROM dramatiq.queue WHERE message_id = %s
    """
    waiting = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    with ThreadPoolExecutor(1) as operator, database.connect() as worker:
        worker.query("BEGIN")
        worker.query(finish, [last])
        ids, queue = ([first, last], None) if by_id else ([], "work")
        cancelled = operator.submit(broker.control.cancel, *ids, queue=queue)
        wait_until(lambda: database.query(waiting, [worker.session]))
        worker.query(finish, [first])
        worker.query("COMMIT")
        assert cancelled.result() == 0
    assert count_states(database) == {"done": 2}
    assert "40P01" not in codes
