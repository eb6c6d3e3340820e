import signal
from dataclasses import replace
from datetime import timedelta

from tests.faults.support import (
    open_gate,
    send,
    start,
    wait_for_health,
    wait_for_heartbeats,
    wait_for_note,
    write,
)
from tests.support import endings, job_row, wait_for_state, wait_until


def test_healthz_names_the_one_group_that_cannot_claim_and_recovers_with_it(app):
    write(app, queues=["other"], unhealthy=1)
    worker = start(app)
    wait_for_health(worker, 200, "ok")
    wait_until(lambda: len(app.database.query("SELECT 1 FROM dramatiq.worker")) == 2)
    with app.database.connect() as holder:
        holder.query("BEGIN; SELECT FROM dramatiq.worker WHERE queue_name = 'work' FOR UPDATE")
        wait_for_health(worker, 503, "work has not been able to claim")
        wait_until(lambda: "other" not in worker.get("/healthz")[1])
    wait_for_health(worker, 200, "ok")


def test_a_full_budget_is_healthy_and_a_stopping_worker_is_not(app):
    write(app, budget=1, unhealthy=1)
    send(app, "gated", "a")
    worker = start(app)
    wait_for_note(app, "start a")
    wait_for_heartbeats(app.database, 1.2)
    wait_for_health(worker, 200, "ok")
    worker.signal(signal.SIGTERM)
    wait_for_health(worker, 503, "work is stopping")


def test_threads_that_hang_as_they_boot_get_no_claims_and_are_unhealthy(app, mode):
    source = """
    class Hangs(dramatiq.Middleware):
        def after_worker_thread_boot(self, broker, thread):
            wait_for("open")
            sys.exit("This must not cost the thread.")

    broker.add_middleware(Hangs())
    """
    write(app, source, unhealthy=0.7)
    job = send(app, "quick", "a")
    worker = start(app, *mode)
    wait_for_health(worker, 503, "every thread of work is still in after_worker_thread_boot")
    assert job_row(app.database, job)["worker"] is None
    open_gate(app)
    wait_for_state(app.database, job, "done")
    wait_for_health(worker, 200, "ok")


def test_a_failure_of_the_workers_own_code_costs_no_thread_and_strands_no_job(app, mode):
    source = """
    run = broker.executor.run
    broker.executor.run = lambda claim: sys.exit() if claim.row.kind == "gated" else run(claim)
    """
    write(app, source, budget=1)
    job = send(app, "gated", "a")
    worker = start(app, *mode)
    wait_for_state(app.database, job, "dead")
    assert set(endings(app.database, job)) == {("crashed", "WorkerCrashed"), ("dead", "WorkerCrashed")}
    wait_for_state(app.database, send(app, "quick", "b"), "done")
    assert len(worker.pids) == 1


def test_a_group_that_has_lost_its_dispatcher_is_replaced_and_gives_up_its_jobs(app, mode):
    source = """
    from mainline_jobs.store import claims
    from mainline_jobs.worker.claiming import dispatcher

    def freeze_at_an_outcome(connection, request, outcomes, *rest):
        if outcomes:
            wait_for("never")
        return trip(connection, request, outcomes, *rest)

    if not os.path.exists("notes"):
        dispatcher._TIMEOUT = 1.0
        trip, claims.trip = claims.trip, freeze_at_an_outcome
    """
    write(app, source, unhealthy=0.7)
    job = send(app, "quick", "a")
    worker = start(app, *mode)
    worker.wait_for_log("work has stalled: its dispatcher stopped")
    wait_for_state(app.database, job, "done")
    assert job_row(app.database, job)["attempt"] == 1
    assert len(worker.wait_for_pids(2)) == 2


def test_a_group_that_does_not_start_its_claims_stops_vouching_for_them(
    broker, routed, start_worker, database
):
    broker.timings = replace(broker.timings, unhealthy=timedelta(seconds=0.3), silent=timedelta(seconds=1))
    message = routed(actor_name="job")(lambda: None).send()
    # As under Dramatiq's own worker, when every shared thread is lost. No supervisor stands above it.
    broker.boot()
    consumer = broker.consume("work")
    try:
        wait_for_state(database, message, "running")
        start_worker()
        wait_for_state(database, message, "done")
        assert endings(database, message) == [("crashed", "WorkerCrashed"), ("done", None)]
    finally:
        consumer.close()
