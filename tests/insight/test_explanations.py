"""An explanation is true, and a wait that an operator chose never hides one that nobody chose."""

from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import NoSuchJob
from mainline_jobs.insight.jobs import find_job, show_job
from mainline_jobs.insight.status import read_status, why_queue
from mainline_jobs.insight.workflow import read_workflow
from mainline_jobs.store import workers
from mainline_jobs.store.reading import tenants
from mainline_jobs.web.app import build
from tests.deploys import StillGroup
from tests.support import Gate, count_states, job_row, wait_for_state, wait_until


@pytest.fixture
def gate(start_worker):
    """Holds jobs until the test is over, and opens before the workers stop."""
    gate = Gate()
    yield gate
    gate.set()


@pytest.fixture
def page(database):
    client = build(database, None, None, "river").test_client()
    return lambda path: " ".join(client.get(path).text.split())


def wait_for(database, **states):
    wait_until(lambda: count_states(database) == states, what=lambda: count_states(database))


@pytest.mark.parametrize(("pause", "read"), [({"tenant": "unpaid"}, 10_000), ({"kind": "old"}, 1000)])
def test_more_paused_jobs_than_are_read_do_not_hide_a_tenants_limit(
    broker, routed, database, start_worker, gate, page, monkeypatch, pause, read
):
    monkeypatch.setattr(tenants, "_MOST_READ", read)
    broker.registry.add_queue("work", budget=4, tenant_limit=1)
    hold, old = (routed(actor_name=kind)(lambda: gate.wait()) for kind in ("hold", "old"))
    broker.control.pause(**pause)
    broker.enqueue_many(old.message_with_options(tenant="unpaid") for _ in range(read + 200))
    for _ in range(6):
        hold.send_with_options(tenant="acme")
    start_worker()
    wait_for(database, running=1, ready=read + 205)

    why = why_queue(database, "work")
    assert (why.reason, "thread" in why.fix.lower()) == ("tenant_limit", False)
    assert f"{read + 200:,} cannot start because" in why.text
    assert "tenant acme is at its limit of 1" in page("/")


@pytest.mark.parametrize("pause", [{"tenant": "unpaid"}, {"kind": "old"}])
@pytest.mark.parametrize("key", [None, "busy"])
def test_a_paused_job_and_those_that_wait_for_threads_are_both_explained(
    broker, routed, database, start_worker, gate, page, pause, key
):
    hold, old = (routed(actor_name=kind)(lambda: gate.wait()) for kind in ("hold", "old"))
    start_worker()
    old.send_with_options(concurrency_key=key)
    gate.wait_for_jobs(1)
    if key:
        parked = old.send_with_options(tenant="unpaid", concurrency_key=key)
        wait_until(lambda: job_row(database, parked)["hold"] == "key")
    broker.control.pause(**pause)
    if not key:
        old.send_with_options(tenant="unpaid")
    assert why_queue(database, "work").reason == "paused"
    broker.enqueue_many(hold.message() for _ in range(9))
    wait_for(database, running=2, ready=9)

    [(what, name)] = pause.items()
    both = f"1 cannot start because {what} {name} is paused; all 2 threads of work are held by"
    assert why_queue(database, "work").reason == "budget_full"
    assert both in read_status(database).queues[0].why.text
    assert both in page("/")


def test_a_raised_budget_is_not_said_to_be_lowered_before_the_next_heartbeat(
    broker, routed, database, start_worker, gate, page
):
    hold = routed(actor_name="hold")(lambda: gate.wait())
    broker.enqueue_many(hold.message() for _ in range(8))
    start_worker()
    wait_for(database, running=2, ready=6)
    database.query(
        """
        CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.budget = 2; RETURN NEW; END';
        CREATE TRIGGER late BEFORE UPDATE ON dramatiq.worker FOR EACH ROW EXECUTE FUNCTION late()
        """
    )
    broker.control.set_budget("work", 6)
    wait_for(database, running=6, ready=2)

    [queue] = read_status(database).queues
    assert (queue.threads_in_use, queue.threads, queue.notes) == (6, 6, [])
    assert "all 6 threads of work" in queue.why.text
    assert "6 of 6" in page("/workers")


def test_a_child_of_a_pipeline_names_the_step_that_the_pipeline_is_at(
    broker, routed, database, start_worker, gate, page
):
    step = routed(actor_name="step", pipe_ignore=True)(lambda: None)
    breaks = routed(actor_name="breaks", max_retries=0, pipe_ignore=True)(lambda: gate.wait() / 0)
    _, middle, _, last = steps = [step.message(), breaks.message(), step.message(), step.message()]
    dramatiq.pipeline(steps).run()
    child = step.send_with_options(after=[last])
    grandchild = step.send_with_options(after=[child])
    start_worker()
    wait_for_state(database, middle, "running")
    why = show_job(database, child.message_id).why
    assert f"a later step of a pipeline, whose breaks {middle.message_id} is running" in why.text
    assert (why.fix, why.stalled_by) == (None, [])

    gate.set()
    wait_for_state(database, middle, "dead")
    for id in child.message_id, grandchild.message_id:
        job = show_job(database, id)
        assert job.why.text.endswith(f"further back, breaks {middle.message_id} is dead")
        assert job.why.fix == f"Run `mainline-jobs retry {middle.message_id}`, or cancel this job."
        assert (middle.message_id, last.message_id) in read_workflow(database, job).edges
        assert f'href="/jobs/{middle.message_id}">See the dead breaks job' in page(f"/jobs/{id}")
    with pytest.raises(NoSuchJob, match=f"{middle.message_id} is dead"):
        find_job(database, last.message_id)


def test_a_worker_that_cannot_claim_shows_its_error_and_offers_no_threads(broker, routed, database, page):
    routed(actor_name="job")(lambda: None)
    StillGroup(broker, "work").enter()
    [(id,)] = database.query("UPDATE dramatiq.worker SET sessions = NULL RETURNING id")
    with database.connect() as connection:
        trouble = workers.Trouble("work", id, False, "audit is <down>")
        workers.report(connection, "token", [trouble], timedelta(hours=1))

    for sessions in None, [0]:  # It loses and regains its connections as it tries again.
        database.query("UPDATE dramatiq.worker SET sessions = %s", [sessions])
        for path in "/", "/workers":
            assert "audit is &lt;down&gt;" in page(path)
            assert ">cannot claim<" in page(path)
        assert not any(words in page("/workers") for words in (">live<", ">gone<", "No worker"))

    database.query("UPDATE dramatiq.worker SET sessions = NULL")
    StillGroup(broker, "work").enter()
    database.query("UPDATE dramatiq.worker SET sessions = NULL")
    [queue] = read_status(database).queues
    assert (queue.threads, queue.needs_attention) == (1, True)
    assert queue.notes[0].endswith("cannot claim: audit is <down>")


def test_rates_go_by_the_time_since_the_first_worker_started(routed, database, start_worker):
    job = routed(actor_name="job")(lambda: None)
    for _ in range(10):
        job.send()
    worker = start_worker()
    wait_for(database, done=10)
    worker.stop(grace=0)

    def rate_after(earlier):
        sql = "UPDATE dramatiq.circumstance SET happened_at = now() - %s, noted_at = now() - %s WHERE began"
        database.query(sql, [earlier, earlier])
        status = read_status(database)
        return (status.at - status.rates_since).total_seconds() / 60, status.queues[0].done_per_minute

    minutes, rate = rate_after(timedelta(minutes=1))
    assert (1 <= minutes < 2, rate) == (True, pytest.approx(10 / minutes))
    minutes, rate = rate_after(timedelta(hours=1))
    assert (minutes, rate) == (pytest.approx(5, abs=1), pytest.approx(10 / minutes))
