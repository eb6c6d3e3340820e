import re
import uuid
from datetime import timedelta
from pathlib import Path

import pytest

import mainline_jobs
from mainline_jobs import step
from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, sandbox, workers
from mainline_jobs.store.schema import scripts
from mainline_jobs.testing import open_sandbox
from mainline_jobs.worker.claiming.running_counts import RunningCounts
from tests.store.claiming import Claimer, claim_now, claim_one
from tests.support import count_states, job_row, state_of

HOUR = timedelta(hours=1)
PACKAGE = Path(mainline_jobs.__file__).parent
MOVES = scripts.SQL / "functions" / "life_cycle.sql"
CHANGES_A_JOB = re.compile(
    r"(UPDATE|DELETE\s+FROM|MERGE\s+INTO|TRUNCATE(\s+TABLE)?)\s+(ONLY\s+)?dramatiq\.(queue|job)\b"
    r"|INSERT\s+INTO\s+dramatiq\.queue\b[^;]*DO\s+UPDATE",
    re.IGNORECASE,
)


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def work(routed, ran):
    return routed(actor_name="work")(lambda name=None: ran.append(name))


def claim_and_hand_back(database, kind):
    me = workers.Identity("work")
    with database.connect() as connection:
        claim_one(connection, me, workers.enter(connection, me, epoch=0, budget=1, routes={}), kind)
        workers.leave(connection, me)


def test_only_the_life_cycles_routines_change_or_delete_a_job():
    sources = [*PACKAGE.rglob("*.py"), *MOVES.parent.glob("*.sql")]
    assert [path for path in sources if CHANGES_A_JOB.search(path.read_text())] == [MOVES]


def test_each_move_is_one_statement_and_is_in_the_diagram():
    internals = (PACKAGE.parent / "docs" / "internals.md").read_text()
    for routine in scripts.statements(MOVES):
        name = re.search(r"dramatiq\.(\w+)", routine)[1]
        assert len(CHANGES_A_JOB.findall(routine)) == (name != "has_started"), name
        assert name in internals


def test_a_job_that_is_handed_back_has_started_only_if_it_had_before(broker, database, routed, jobs):
    sleeper = routed(actor_name="sleeper")(lambda: step.sleep("nap", HOUR))
    message = sleeper.send()
    for _ in range(2):  # The second time round, it has the attempts of its message's first send.
        claim_and_hand_back(database, "sleeper")
        assert job_row(database, message)["started_at"] is None
        jobs.drain()
        broker.control.retry(message)
        started = job_row(database, message)["started_at"]
        claim_and_hand_back(database, "sleeper")
        assert job_row(database, message)["started_at"] == started is not None
        jobs.drain(ahead=2 * HOUR)
        assert state_of(database, message) == "done"
        broker.enqueue(message)


def test_a_pause_across_a_tick_leaves_a_half_finished_tick_to_finish(broker, database, routed, jobs, ran):
    @routed()
    def report():
        step.run("begin", lambda: ran.append("begun"))
        step.wait_for("go")
        ran.append("finished")

    broker.schedules.set("hourly", report.message(), every=HOUR)
    jobs.drain(ahead=HOUR)
    [tick] = jobs.sent()
    jobs.signal(tick, "go")
    claim_and_hand_back(database, "report")
    broker.control.pause("work")
    jobs.drain(ahead=2 * HOUR)
    broker.control.resume("work")
    jobs.drain()
    assert state_of(database, tick.id) == "done"
    assert ran.count("finished") == 1


@pytest.mark.parametrize("depends", ["a merged send", "a child", "a signal", "nothing"])
def test_a_pause_replaces_a_waiting_tick_only_if_nothing_depends_on_it(broker, work, jobs, ran, depends):
    broker.schedules.set("hourly", work.message_with_options(args=["tick"], unique_key="k"), every=HOUR)
    broker.control.pause("work")
    jobs.drain(ahead=HOUR)
    [tick] = jobs.sent()
    if depends == "a merged send":
        broker.enqueue(mine := work.message_with_options(unique_key="k"))
    elif depends == "a child":
        work.send_with_options(args=["child"], after=[tick.id])
    elif depends == "a signal":
        jobs.signal(tick, "go")
    jobs.drain(ahead=2 * HOUR)
    assert (tick.id in [job.id for job in jobs.sent()]) == (depends != "nothing")
    if depends == "a merged send":
        work.send_with_options(args=["child"], after=[mine])
    broker.control.resume("work")
    jobs.drain()
    assert ran == ["tick", "child"][: 1 + (depends in ("a merged send", "a child"))]


@pytest.mark.parametrize("moved_by", ["this release", "the last"])
def test_a_moved_caller_that_is_retried_waits_for_its_child_in_its_new_queue(
    broker, database, routed, jobs, moved_by
):
    broken = [True]
    child = routed("children", actor_name="child", max_retries=0)(lambda: 1 / (not broken))
    caller = routed(actor_name="caller", max_retries=0)(lambda: step.call("it", [child.message()]) and None)
    broker.registry.add_queue("other", budget=1)
    message = caller.send()
    jobs.drain(raise_errors=False)
    assert count_states(database) == {"dead": 2}
    broker.control.move(message, to="other")
    edges = "SELECT queue_name FROM dramatiq.dependency"
    assert database.query(edges) == [("other",)]
    if moved_by == "the last":
        database.query("UPDATE dramatiq.dependency SET queue_name = 'work'")
    broken.clear()
    broker.control.retry(state="dead")
    jobs.drain(caller)
    # Two queues' workers could each leave the caller's wake-up to the other.
    assert (state_of(database, message), database.query(edges)) == ("blocked", [("other",)])
    jobs.drain()
    assert count_states(database) == {"done": 2}


def test_a_chain_of_calls_of_any_depth_is_cancelled_and_retried_from_its_root(broker, database, work):
    chain = [work.message() for _ in range(600)]
    broker.enqueue_many(chain)
    database.query(
        """
        INSERT INTO dramatiq.called (job, name, occurrence, position, child, kind)
        SELECT job, 'next', 0, 1, child, 'work' FROM unnest(%s::uuid[], %s::uuid[]) AS link (job, child)
        """,
        ([one.message_id for one in chain[:-1]], [one.message_id for one in chain[1:]]),
    )
    assert broker.control.cancel(chain[0]) == 1
    assert count_states(database) == {"cancelled": 600}
    assert broker.control.retry(chain[0]) == 1
    assert count_states(database) == {"ready": 600}


@pytest.mark.parametrize(
    ("fleet_limit", "tenant_limit", "passes"), [(1, None, True), (None, 1, True), (2, 2, False)]
)
def test_a_job_behind_a_limit_keeps_no_job_of_another_queue_from_its_key(
    broker, database, work, fleet_limit, tenant_limit, passes
):
    broker.registry.add_queue("idle", budget=1)
    database.query(
        """
        INSERT INTO dramatiq.declared_queue (name, budget, fleet_limit, tenant_limit)
        VALUES ('work', 2, %s, %s)
        """,
        (fleet_limit, tenant_limit),
    )
    work.send_with_options(tenant="acme")
    claim_now(database, Queue("work", 2), ["work"], 1)
    work.send_with_options(tenant="acme", concurrency_key="k")
    later = work.send_with_options(tenant="acme", concurrency_key="k", queue="idle")
    claim_now(database, Queue("idle", 1), ["work"], 1)
    assert state_of(database, later) == ("running" if passes else "ready")


@pytest.mark.parametrize("limit", ["fleet_limit", "tenant_limit"])
def test_a_limit_counts_the_jobs_that_were_claimed_after_the_clock_went_back(
    database, work, monkeypatch, limit
):
    queue, me = Queue("work", 2, **{limit: 1}), workers.Identity("work")
    claimer = Claimer(queue, ["work"])
    with database.connect() as connection:
        epoch = workers.enter(connection, me, epoch=0, budget=2, routes={})
        list(claimer.trips(connection, me.id, epoch, 1))  # It counts the running jobs, and finds none.
        for _ in range(2):
            work.send_with_options(tenant="acme")
        claim_now(database, queue, ["work"], 1)
        # The worker's own clock has gone on a minute further than the database's.
        database.query(
            "UPDATE dramatiq.queue SET mtime = mtime - interval '1 minute' WHERE claim IS NOT NULL"
        )
        claimer.now += 61
        monkeypatch.setattr(RunningCounts, "due", lambda self, now: "recent")
        list(claimer.trips(connection, me.id, epoch, 1, afresh=False))
    assert count_states(database) == {"running": 1, "ready": 1}


STRANDINGS = {
    "its parent's news was lost": "DELETE FROM dramatiq.changed_parent",
    "it has no parent left": "DELETE FROM dramatiq.dependency",
    "its edge is in another queue": "UPDATE dramatiq.dependency SET status = 'check', queue_name = 'gone'",
    "its key is free": """
        DELETE FROM dramatiq.dependency; UPDATE dramatiq.queue SET hold = 'key' WHERE hold = 'parents'
    """,
    "its worker has no row": """
        DELETE FROM dramatiq.dependency;
        UPDATE dramatiq.queue SET hold = NULL, state = 'consumed', claim = 1, worker = 'gone'
        WHERE hold = 'parents'
    """,
}


@pytest.mark.parametrize("how", STRANDINGS)
def test_retry_frees_a_job_that_nothing_would_wake(broker, database, work, jobs, ran, how):
    parent = work.send()
    child = work.send_with_options(args=["child"], after=[parent], concurrency_key="k")
    me = workers.Identity("work")
    with database.connect() as connection:
        claim = claim_one(connection, me, workers.enter(connection, me, epoch=0, budget=1, routes={}), "work")
        sandbox.release(connection, ["work"])
        claims.end_alone(connection, "work", Outcome(parent.message_id, claim, "done"))
    database.query(STRANDINGS[how])
    assert jobs.drain() == []
    assert broker.control.retry(child) == 1
    jobs.drain()
    assert ran == ["child"]


def test_retry_leaves_a_job_that_has_reason_to_wait(broker, database, work):
    for _ in range(2):
        work.send_with_options(concurrency_key="k")
    work.send_with_options(after=[work.send_with_options(after=[str(uuid.uuid4())])])
    claim_now(database, Queue("work", 2), ["work"], 2)
    assert broker.control.retry(queue="work") == 0
    assert count_states(database) == {"running": 1, "ready": 1, "blocked": 2}


def test_a_finished_message_runs_again_after_the_clock_went_back(broker, database, work, jobs, ran):
    message = work.send("once")
    jobs.drain()
    database.query("UPDATE dramatiq.queue SET mtime = mtime + interval '1 minute'")
    broker.enqueue(message)
    jobs.drain()
    assert ran == ["once", "once"]
