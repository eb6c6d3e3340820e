"""The blame for what real workers did. The truth is in the database's own times, so any speed will do."""

import threading
from datetime import timedelta

import pytest

from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.store.reading import fleet
from tests.faults.support import open_gate, send, start, wait_for_note, write
from tests.insight.blame.past import shares
from tests.support import Gate, count_states, wait_for_state, wait_until

BRIEF = timedelta(milliseconds=1)
HOUR = timedelta(hours=1)
ROUNDING = 0.005


def miss_of(database, kind):
    misses = (miss for queue in read_status(database).queues for miss in queue.misses)
    return next((miss for miss in misses if miss.kind == kind), None)


def seconds_of(miss):
    return {cause: share * miss.waited for cause, share in shares(miss.causes).items()}


def moments(database, sql, *values):
    return [moment.timestamp() for (moment,) in database.query(sql, values)]


def changes(database, sort):
    return moments(database, "SELECT happened_at FROM dramatiq.circumstance WHERE sort = %s ORDER BY 1", sort)


def ready_at(database, job):
    [moment] = moments(database, "SELECT ready_at FROM dramatiq.job WHERE id = %s", job)
    return moment


def longest_wait(database):
    sql = "SELECT date_part('epoch', max(started_at - ready_at)) FROM dramatiq.job"
    return database.query(sql)[0][0]


def test_one_wait_is_split_among_no_worker_a_pause_and_two_tenants(broker, routed, start_worker, database):
    gate = threading.Event()
    scan = routed(budget=4, max_wait=BRIEF, actor_name="scan")(lambda: gate.wait())
    job = routed(actor_name="cron")(lambda: None).send_with_options(priority=9)
    broker.control.pause(kind="cron")
    start_worker()
    for tenant in ("acme", "acme", "acme", "globex"):
        wait_for_state(database, scan.send_with_options(tenant=tenant), "running")
    broker.control.resume(kind="cron")
    paused, resumed = changes(database, "kind_paused")
    truth = {"no_worker": paused - ready_at(database, job.message_id), "kind_paused": resumed - paused}

    during = wait_until(
        lambda: (
            (miss := miss_of(database, "cron")) and shares(miss.causes).get("threads scan", 0) > 0.5 and miss
        )
    )
    held = during.ended_at.timestamp() - resumed
    assert seconds_of(during) == pytest.approx(truth | {"threads scan": held}, abs=ROUNDING)
    first = during.causes[0]
    assert first.tenants == pytest.approx({"acme": first.share * 0.75, "globex": first.share / 4}, abs=0.001)

    gate.set()
    wait_until(lambda: count_states(database) == {"done": 5})
    after = seconds_of(miss_of(database, "cron"))
    assert {cause: after[cause] for cause in truth} == pytest.approx(truth, abs=ROUNDING)
    assert after["threads scan"] > held / 2


@pytest.mark.parametrize(
    ("cause", "of_queue", "of_actor", "of_job"),
    [
        ("rate_limit", {}, {"rate_limit": (1, HOUR)}, {}),
        ("tenant_rate_limit", {}, {"tenant_rate_limit": (1, HOUR)}, {"tenant": "acme"}),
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
    held = mail.send_with_options(**of_job)

    # Until it has waited longer than the first did, for the worker to boot.
    during = wait_until(lambda: (miss := miss_of(database, "mail")).waited > longest_wait(database) and miss)
    broker.control.cancel(held)
    after = miss_of(database, "mail")
    gate.set()
    assert (during.ongoing, after.ongoing) == (True, False)
    assert shares(during.causes) == shares(after.causes) == {cause: 1}


def test_the_time_that_a_job_ran_before_a_hand_back_is_not_a_wait(routed, start_worker, database):
    gate = Gate()

    @routed(budget=3, max_wait=HOUR)
    def slow():
        while not gate.wait(0.01):
            pass

    old = start_worker()
    for _ in range(3):
        slow.send()
    gate.wait_for_jobs(3)
    old.stop(grace=0)
    wait_until(lambda: count_states(database) == {"ready": 3})
    database.query(
        "UPDATE dramatiq.queue SET sent_at = sent_at - %(h)s, run_at = run_at - %(h)s", {"h": 2 * HOUR}
    )

    def check():
        [queue], [lane] = read_status(database).queues, read_timeline(database, None, None).queues
        assert queue.missed is None
        assert not lane.missed

    check()
    start_worker()
    wait_until(lambda: count_states(database) == {"running": 3})
    check()
    gate.set()
    wait_until(lambda: count_states(database) == {"done": 3})
    check()


def test_a_killed_worker_is_missed_from_its_death_and_not_from_its_rescue(app, database):
    worker = start(write(app, budget=1))
    crashed = send(app, "gated", "a")
    wait_for_note(app, "start a")
    waiting = send(app, "gated", "b")
    since = ready_at(database, waiting)
    heartbeats = "SELECT max(heartbeat_at) FROM dramatiq.worker"
    wait_until(lambda: moments(database, heartbeats)[0] > since + 1 + longest_wait(database))
    worker.kill()
    open_gate(app)
    start(app)
    for job in (waiting, crashed):
        wait_for_state(database, job, "done")

    [heard] = moments(database, "SELECT last_heard_at FROM dramatiq.attempt")
    _, left, entered = changes(database, "group")
    assert heard == left
    [(ended, ready)] = database.query(
        "SELECT min(ended_at), max(ready_at) FROM dramatiq.history WHERE id = %s", [crashed]
    )
    assert ready == ended
    # This period ends before the rescue, which begins another wait.
    [lane] = read_timeline(database, BRIEF, ended.fromtimestamp(since + 1, ended.tzinfo)).queues
    [blame] = lane.blames
    seconds = {cause: share * blame.wait.seconds for cause, share in shares(blame.causes).items()}
    assert seconds["no_worker"] == pytest.approx(entered - heard, abs=ROUNDING)
    assert seconds["threads gated"] >= heard - since - ROUNDING


def test_plain_jobs_and_heartbeats_add_nothing_to_the_record(routed, start_worker, database):
    work = routed(actor_name="work")(lambda: None)
    start_worker()
    wait_for_state(database, work.send(), "done")
    size = "SELECT (SELECT count(*) FROM dramatiq.circumstance), (SELECT count(*) FROM dramatiq.ended_wait)"
    before, since = database.query(size), fleet.now(database)
    wait_for_state(database, work.send(), "done")
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.worker WHERE heartbeat_at > %s", [since]))
    assert database.query(size) == before
