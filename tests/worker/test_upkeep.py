from mainline_jobs.store import workers
from tests.faults.support import groups, send, start, timings, wait_for_note, write
from tests.support import count_states, job_row, wait_for_state, wait_until


def test_finished_jobs_are_pruned_while_the_queue_is_never_idle(broker, routed, start_worker, database):
    broker.timings = timings(keep=0.2)

    @routed(budget=2)
    def endless():
        endless.send()

    first = [endless.send() for _ in range(10)]
    start_worker()
    wait_until(lambda: not any(job_row(database, message) for message in first))
    later = [id for (id,) in database.query("SELECT id::text FROM dramatiq.job")]
    wait_until(lambda: not any(job_row(database, id) for id in later))
    assert count_states(database).keys() & {"ready", "running"}


def test_any_worker_that_is_left_rescues_and_prunes_for_every_queue(app):
    write(app, queues=["other"], stale=0.3, keep=0.5)
    job = send(app, "gated", "a")
    first = start(app, "work")
    wait_for_note(app, "start a")
    survivor = start(app, "other")
    done = send(app, "quick", "b")
    wait_until(lambda: "ran b" in app.notes and "running" not in str(job_row(app.database, done)))
    first.kill()

    wait_for_state(app.database, job, "ready")
    wait_until(lambda: job_row(app.database, done) is None)
    assert groups(app.database) == [survivor.pid]


def test_a_duty_that_keeps_failing_does_not_stop_the_rescue(broker, routed, start_worker, database, caplog):
    broker.timings = timings(stale=1.5)
    routed(actor_name="quick")(lambda: None)
    with database.connect() as connection:
        workers.enter(connection, gone := workers.Identity("work"), epoch=0, budget=1, routes={})
    database.query("DROP FUNCTION dramatiq.depths")
    start_worker()

    wait_until(lambda: not database.query("SELECT 1 FROM dramatiq.worker WHERE id = %s", [gone.id]))
    wait_until(lambda: "counting failed" in caplog.text)
