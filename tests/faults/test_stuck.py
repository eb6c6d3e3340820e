"""Jobs that their time limit cannot interrupt."""

import re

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


def test_a_stuck_thread_is_shown_and_a_successor_takes_its_place_in_the_budget(app):
    write(app, BLOCKS, stuck=0.2)
    pipe(app)
    healthy, stuck, waiting = send(app, "gated", "a"), send(app, "blocks"), send(app, "quick", "b")
    worker = start(app)
    worker.wait_for_log(rf"Stuck past the time limit.*blocks\[{stuck}\]")
    wait_until(lambda: app.database.query("SELECT sum(stuck) FROM dramatiq.worker") == [(1,)])
    wait_for_state(app.database, waiting, "done")
    # It is still running, so it must not start again.
    assert endings(app.database, stuck) == []

    open_gate(app)
    wait_for_state(app.database, stuck, "done")
    assert endings(app.database, healthy) == [("done", None)]
    assert endings(app.database, stuck) == TIMED_OUT_ONCE
    assert groups(app.database) == [worker.pid]


def test_a_queue_whose_threads_keep_sticking_works_on_and_its_neighbours_long_job_runs_once(app, mode):
    # Under gevent, a job that swallows its interrupt sticks without holding the hub.
    source = """
    @job(time_limit=100, max_retries=0)
    def sticks():
        try:
            wait_for("never")
        finally:
            wait_for("never")
    """
    write(app, source, budget=1, queues=["other"], stuck=0.2)
    long = send(app, "gated", "a", queue="other")
    worker = start(app, *mode, "--grace", "0.1")
    wait_for_note(app, "start a")
    behind = send(app, "quick", "behind", queue="other")
    stuck = []
    for _ in range(2):
        stuck.append(send(app, "sticks"))
        wait_for_state(app.database, stuck[-1], "running")
        wait_for_state(app.database, send(app, "quick", "b"), "done")
    assert app.notes.count("start a") == 1
    # The long job still fills its queue's budget, two processes later.
    assert len(worker.wait_for_pids(3)) == 3
    assert job_row(app.database, behind)["state"] == "ready"
    assert len(set(re.findall("Metrics at (.*)", worker.log))) == 1
    wait_until(lambda: worker.get("/healthz") == (200, "ok\n"))
    assert worker.metric("river_job_count_total", queue="work") == 1
    # The second process has gone with its stuck job, since nothing else kept it.
    wait_until(lambda: worker.metric("river_job_stuck", queue="work") == 1)

    open_gate(app)
    wait_for_state(app.database, behind, "done")
    assert endings(app.database, long) == [("done", None)]
    for job in stuck:
        wait_for_state(app.database, job, "dead")
        assert endings(app.database, job) == [("dead", "TimeLimitExceeded")]
    wait_until(lambda: groups(app.database) == [worker.pid] * 2)


def test_a_stuck_job_that_holds_the_hub_ends_its_process_and_only_that_job_is_charged(app):
    write(app, BLOCKS, budget=1, queues=["other"], stuck=0.2)
    pipe(app)
    bystander = send(app, "gated", "a", queue="other")
    start(app, "--gevent")
    wait_for_note(app, "start a")
    stuck = send(app, "blocks")

    wait_for_state(app.database, stuck, "done")
    assert endings(app.database, stuck) == TIMED_OUT_ONCE
    wait_for_note(app, "start a", times=2)
    assert endings(app.database, bystander) == [("interrupted", None)]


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
