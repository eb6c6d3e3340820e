"""The blame for what real workers did, against a stopwatch."""

import threading
import time
from datetime import timedelta

import pytest

from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.store.reading import fleet
from tests.faults.support import open_gate, send, start, wait_for_note, write
from tests.insight.blame.past import shares
from tests.support import count_states, wait_for_state, wait_until

BRIEF = timedelta(seconds=0.2)


def missed(database):
    return read_status(database).queues[0].missed


def test_one_wait_is_split_among_no_worker_a_pause_and_two_tenants(broker, routed, start_worker, database):
    gate, marks = threading.Event(), {}
    scan = routed(budget=4, max_wait=BRIEF, actor_name="scan")(lambda: gate.wait())
    cron = routed(actor_name="cron")(lambda: marks.update(started=time.monotonic()))
    broker.control.pause(kind="cron")
    broker.control.resume(kind="cron")
    job = cron.send_with_options(priority=9)
    marks["sent"] = time.monotonic()
    time.sleep(1)

    broker.control.pause(kind="cron")
    marks["paused"] = time.monotonic()
    start_worker()
    for tenant in ("acme", "acme", "acme", "globex"):
        wait_for_state(database, scan.send_with_options(tenant=tenant), "running")
    time.sleep(0.5)
    broker.control.resume(kind="cron")
    marks["resumed"] = time.monotonic()
    time.sleep(2)
    gate.set()
    wait_for_state(database, job, "done")

    whole = marks["started"] - marks["sent"]
    threads = (marks["started"] - marks["resumed"]) / whole
    truth = {
        "no_worker": (marks["paused"] - marks["sent"]) / whole,
        "kind_paused": (marks["resumed"] - marks["paused"]) / whole,
        "threads scan": threads,
    }
    lanes = [read_timeline(database, span, None).lanes[0] for span in (None, timedelta(days=7))]
    for causes in (missed(database).causes, *(lane.blames[0].causes for lane in lanes)):
        assert {name: shares(causes)[name] for name in truth} == pytest.approx(truth, abs=0.05)
        [tenants] = [cause.tenants for cause in causes if cause.kind == "scan"]
        assert tenants == pytest.approx({"acme": threads * 0.75, "globex": threads * 0.25}, abs=0.05)


@pytest.mark.parametrize(
    ("cause", "of_queue", "of_actor", "of_job"),
    [
        ("rate_limit", {}, {"rate_limit": (1, timedelta(seconds=1))}, {}),
        ("tenant_rate_limit", {}, {"tenant_rate_limit": (1, timedelta(seconds=1))}, {"tenant": "acme"}),
        ("tenant_limit", {"tenant_limit": 1}, {}, {"tenant": "acme"}),
        ("fleet_limit mail", {"fleet_limit": 1}, {}, {}),
        ("key", {}, {}, {"concurrency_key": "k"}),
    ],
)
def test_a_limit_is_named_during_and_after(
    broker, routed, start_worker, database, cause, of_queue, of_actor, of_job
):
    gate = threading.Event()
    broker.registry.add_queue("work", budget=8, max_wait=BRIEF, **of_queue)
    mail = routed(actor_name="mail", **of_actor)(lambda: gate.wait())
    start_worker()
    wait_until(lambda: not of_actor or database.query("SELECT 1 FROM dramatiq.rate_rule"))
    wait_for_state(database, mail.send_with_options(**of_job), "running")
    # On a slow machine, its own wait for the worker to boot could be the longest.
    database.query("UPDATE dramatiq.queue SET run_at = started_at")
    for _ in range(2):
        mail.send_with_options(**of_job)

    during = wait_until(lambda: (miss := missed(database)) and miss.waited > 1 and miss)
    gate.set()
    wait_until(lambda: count_states(database) == {"done": 3})
    for miss in (during, missed(database)):
        assert next(iter(shares(miss.causes))) == cause
        assert not any(one.reason == "threads" for one in miss.causes)


def test_a_backlog_of_empty_jobs_is_blamed_on_them(broker, routed, start_worker, database):
    empty = routed(budget=4, max_wait=timedelta(seconds=0.01), actor_name="empty")(lambda: None)
    start_worker()
    wait_for_state(database, empty.send(), "done")
    database.query("DELETE FROM dramatiq.queue")
    broker.enqueue_many([empty.message() for _ in range(3000)])
    wait_until(lambda: count_states(database) == {"done": 3000})
    assert next(iter(shares(missed(database).causes))) == "threads empty"


def test_the_time_that_a_job_ran_before_a_hand_back_is_not_a_wait(routed, start_worker, database):
    gate = threading.Event()

    @routed(budget=3, max_wait=timedelta(seconds=30))
    def slow():
        while not gate.wait(0.01):
            pass

    old = start_worker()
    for job in [slow.send() for _ in range(3)]:
        wait_for_state(database, job, "running")
    database.query(
        "UPDATE dramatiq.queue SET sent_at = sent_at - '45 s'::interval, run_at = run_at - '45 s'::interval"
    )
    stopped_at = fleet.now(database)
    old.stop(grace=0)
    wait_until(lambda: count_states(database) == {"ready": 3})
    # The worker reports the true start, so the 45 s are put into the attempts afterwards.
    database.query("UPDATE dramatiq.attempt SET started_at = ready_at")

    def check():
        [queue], [lane] = read_status(database).queues, read_timeline(database, None, None).lanes
        assert queue.missed is None
        assert not lane.missed
        assert max(lane.waits) <= (fleet.now(database) - stopped_at).total_seconds()

    check()
    start_worker()
    wait_until(lambda: count_states(database) == {"running": 3})
    check()
    gate.set()
    wait_until(lambda: count_states(database) == {"done": 3})
    check()


def test_a_killed_worker_is_missed_from_its_death_and_not_from_its_rescue(app, database):
    crashed = send(write(app, budget=1), "gated", "a")
    worker = start(app)
    wait_for_note(app, "start a")
    database.query("UPDATE dramatiq.queue SET run_at = started_at")
    waiting, sent_at = send(app, "gated", "b"), time.monotonic()
    time.sleep(2)
    worker.kill()
    held_for = time.monotonic() - sent_at
    time.sleep(1)
    open_gate(app)
    start(app)
    for job in (waiting, crashed):
        wait_for_state(database, job, "done")

    [lane] = read_timeline(database, None, None).lanes
    [blame] = lane.blames
    assert shares(blame.causes).keys() - {"unknown"} == {"no_worker", "threads gated"}
    assert shares(blame.causes)["threads gated"] * blame.wait.seconds == pytest.approx(held_for, abs=0.9)
    [(ended, ready)] = database.query(
        "SELECT min(ended_at), max(ready_at) FROM dramatiq.history WHERE id = %s", [crashed]
    )
    assert ready == ended


def test_plain_jobs_and_heartbeats_add_nothing_to_the_record(routed, start_worker, database):
    work = routed(actor_name="work")(lambda: None)
    start_worker()
    wait_for_state(database, work.send(), "done")
    size = "SELECT (SELECT count(*) FROM dramatiq.circumstance), (SELECT count(*) FROM dramatiq.ended_wait)"
    before, since = database.query(size), fleet.now(database)
    wait_for_state(database, work.send(), "done")
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.worker WHERE heartbeat_at > %s", [since]))
    assert database.query(size) == before
