"""Jobs that their time limit cannot interrupt."""

from tests.faults.support import groups, open_gate, pipe, send, start, wait_for_note, write
from tests.support import endings, job_row, wait_for_state, wait_until

BLOCKS = """
@job(time_limit=100, min_backoff=1, max_backoff=1)
def blocks():
    note("attempt", current_job().attempt)
    if current_job().attempt == 1:
        block_in_c("pipe")
"""
TIMED_OUT_ONCE = [("retry", "TimeLimitExceeded"), ("done", None)]


def test_a_stuck_thread_is_shown_and_its_worker_replaces_itself_once_the_healthy_jobs_end(app):
    write(app, BLOCKS, stuck=0.2)
    pipe(app)
    healthy, stuck, waiting = send(app, "gated", "a"), send(app, "blocks"), send(app, "quick", "b")
    worker = start(app)
    worker.wait_for_log(rf"Stuck past the time limit.*blocks\[{stuck}\]")
    wait_until(lambda: app.database.query("SELECT stuck FROM dramatiq.worker") == [(1,)])
    assert worker.metric("river_job_active", queue="work") == 2
    assert job_row(app.database, waiting)["worker"] is None

    open_gate(app)
    for job in (stuck, waiting):
        wait_for_state(app.database, job, "done")
    assert endings(app.database, healthy) == [("done", None)]
    assert endings(app.database, stuck) == TIMED_OUT_ONCE
    assert groups(app.database) == [worker.pid]


def test_a_wholly_stuck_queue_works_again_and_only_the_stuck_job_is_charged(app, mode):
    write(app, BLOCKS, budget=1, queues=["other"], stuck=0.2)
    pipe(app)
    bystander = send(app, "gated", "a", queue="other")
    worker = start(app, *mode, "--grace", "0.1")
    wait_for_note(app, "start a")
    stuck, waiting = send(app, "blocks"), send(app, "quick", "b")

    for job in (stuck, waiting):
        wait_for_state(app.database, job, "done")
    assert endings(app.database, stuck) == TIMED_OUT_ONCE
    wait_for_note(app, "start a", times=2)
    assert endings(app.database, bystander) == [("interrupted", None)]
    wait_until(lambda: groups(app.database) == [worker.pid] * 2)


def test_a_job_that_overran_only_because_its_process_was_held_up_is_not_stuck(app, mode):
    write(
        app,
        f"""
        @job(time_limit=500, max_retries=0)
        def neighbour():
            note("neighbour")
            wait_for("never")

        @job()
        def hog():
            while not os.path.exists("notes"):
                time.sleep(0.01)
            (ctypes.{"CDLL" if mode else "PyDLL"}(None)).system(b"sleep 2")
        """,
        stuck=0.2,
    )
    neighbour, hog = send(app, "neighbour"), send(app, "hog")
    worker = start(app, *mode)
    wait_for_state(app.database, neighbour, "dead")
    wait_for_state(app.database, hog, "done")
    assert endings(app.database, hog) == [("done", None)]
    assert "Stuck" not in worker.log
