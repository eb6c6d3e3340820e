"""A worker that has stopped making progress, or has grown too large, is replaced."""

import os
import signal

from tests.faults.support import (
    groups,
    open_gate,
    pipe,
    send,
    start,
    wait_for_health,
    wait_for_heartbeats,
    wait_for_note,
    write,
)
from tests.support import children_of, endings, job_row, wait_for_state, wait_until

HOG = """
@job(time_limit=LIMIT)
def hog():
    note("hog")
    if not os.path.exists("open"):
        block_in_c("pipe", hold_gil=HOLD_GIL)
"""

GROWS = """
kept = []

@job(max_retries=0)
def grows():
    kept.append(b"x" * 120 * 2**20)
    note("grown")
    wait_for("open")
"""


def test_a_job_that_holds_the_gil_or_the_hub_within_its_limit_runs_once_and_other_queues_go_on(app, mode):
    source = f"LIMIT, HOLD_GIL = 600_000, {not mode}" + HOG
    write(app, source, budget=1, queues=["other"], unhealthy=0.7, silent=4)
    let_go = pipe(app)
    job = send(app, "hog")
    worker = start(app, *mode)
    wait_for_note(app, "hog")
    behind = send(app, "quick", "a")
    wait_for_state(app.database, send(app, "only_other", queue="other"), "done")
    wait_for_health(worker, 503, "holds jobs that are not making progress")
    wait_for_heartbeats(app.database, 4)
    assert endings(app.database, job) == []
    assert job_row(app.database, behind)["state"] == "ready"

    let_go()
    wait_for_state(app.database, behind, "done")
    assert app.notes == ["hog", "ran a"]
    wait_for_health(worker, 200, "ok")
    wait_until(lambda: groups(app.database) == [worker.pid] * 2)


def test_a_job_that_holds_the_gil_past_its_limit_has_its_process_killed(app, mode):
    write(app, "LIMIT, HOLD_GIL = 100, True" + HOG, unhealthy=0.7)
    pipe(app)
    worker = start(app, *mode)
    job = send(app, "hog")
    worker.wait_for_log("Starting its successor")
    open_gate(app)
    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("crashed", "WorkerCrashed"), ("done", None)]
    assert "has no job left within its time limit" in worker.log


def test_a_suspended_worker_is_killed_and_replaced(app):
    write(app, unhealthy=0.7)
    send(app, "gated", "a")
    worker = start(app)
    wait_for_note(app, "start a")
    os.kill(worker.pid, signal.SIGSTOP)
    wait_for_note(app, "start a", times=2)


def test_a_leaked_log_lock_has_the_worker_replaced_and_costs_the_frozen_job_no_attempt(app, mode):
    write(
        app,
        """
        import logging, threading

        class Logs(dramatiq.Middleware):
            def before_process_message(self, broker, message):
                logging.warning("Starting a job.")

        broker.add_middleware(Logs())

        @job()
        def leaks():
            def hold():
                logging.root.handlers[0].acquire()
                note("leaked")
                wait_for("never")

            threading.Thread(target=hold, daemon=True).start()
        """,
        budget=1,
        unhealthy=0.7,
        silent=2,
    )
    worker = start(app, *mode)
    wait_for_state(app.database, send(app, "leaks"), "done")
    wait_for_note(app, "leaked")
    frozen = send(app, "quick", "frozen")
    wait_for_health(worker, 503, "work has stalled: frozen outside the job's own code: quick")

    wait_for_state(app.database, send(app, "quick", "next"), "done")
    wait_for_state(app.database, frozen, "done")
    assert job_row(app.database, frozen)["attempt"] == 1
    wait_for_health(worker, 200, "ok")
    wait_until(lambda: not os.path.exists(f"/proc/{worker.pids[0]}"))


def test_a_worker_goes_on_until_a_successor_has_booted(app):
    source = """
    assert not os.path.exists("broken")

    @job(time_limit=100, max_retries=0)
    def blocks():
        block_in_c("pipe")
    """
    write(app, source, stuck=0.2)
    pipe(app)
    worker = start(app)
    open_gate(app, "broken")
    stuck = send(app, "blocks")
    worker.wait_for_log("failed to start, and exited with 1")
    wait_for_state(app.database, send(app, "quick", "a"), "done")
    assert len(worker.pids) == 1

    (app.folder / "broken").unlink()
    wait_for_state(app.database, stuck, "dead")


def test_a_successor_that_hangs_as_it_imports_the_app_is_logged_ended_and_tried_again(app):
    source = """
    if os.path.exists("hang"):
        os.remove("hang")
        note(os.getpid())
        block_in_c("pipe", hold_gil=True)
    """
    write(app, source, unhealthy=0.7)
    pipe(app)
    worker = start(app)
    open_gate(app, "hang")
    os.kill(worker.pid, signal.SIGKILL)
    [hung] = wait_until(lambda: app.notes)
    wait_for_state(app.database, send(app, "quick", "a"), "done")
    assert f"Killed worker {hung}: it has not booted in" in worker.log
    assert not os.path.exists(f"/proc/{hung}")


def test_the_port_reports_trouble_while_no_worker_can_boot(app):
    write(app, 'assert not os.path.exists("broken")', unhealthy=0.7)
    worker = start(app)
    open_gate(app, "broken")
    os.kill(worker.pid, signal.SIGKILL)
    wait_for_health(worker, 503, "its successor has not started")
    (app.folder / "broken").unlink()
    wait_for_health(worker, 200, "ok")


def test_a_worker_past_its_memory_finishes_its_jobs_and_is_replaced(app, mode):
    write(app, GROWS)
    worker = start(app, *mode, "--max-memory", "150", "--grace", "0")
    first, job = worker.pid, send(app, "grows")
    worker.wait_for_log(r"uses \d+ MB, which is past --max-memory 150")
    later = send(app, "quick", "a")
    wait_for_state(app.database, later, "done")
    assert f":{first}:" not in job_row(app.database, later)["worker"]
    wait_until(lambda: worker.get("/healthz") == (200, "ok\n"))

    open_gate(app)
    wait_until(lambda: groups(app.database) == worker.pids[1:])
    assert endings(app.database, job) == [("done", None)]
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_memory_limit_keeps_a_slot_to_two_processes_however_long_their_jobs_run(app):
    write(app, GROWS.replace('wait_for("open")', "wait_for(str(os.getpid()))"), budget=8)
    worker = start(app, "--max-memory", "150")
    first = send(app, "grows")
    wait_until(lambda: len(worker.pids) == 2)
    send(app, "grows")
    worker.wait_for_log("A successor starts when one of them has exited")
    later = send(app, "quick", "a")
    wait_for_heartbeats(app.database, 1.5)  # Longer than the least time between two starts.
    assert len(children_of(worker.popen.pid)) == 3  # With the fork that outlives the supervisor.

    open_gate(app, str(worker.pids[0]))
    wait_for_state(app.database, later, "done")
    assert endings(app.database, first) == [("done", None)]
    assert groups(app.database) == sorted(worker.wait_for_pids(3)[1:])


def test_a_job_that_kills_a_retiring_worker_is_charged_the_crash(app):
    # Or one that runs out of memory every time would never be dead.
    write(app, GROWS, stale=3600)
    worker = start(app, "--max-memory", "150")
    job = send(app, "grows")
    wait_until(lambda: len(worker.pids) == 2)
    os.kill(worker.pids[0], signal.SIGKILL)
    assert wait_until(lambda: endings(app.database, job)) == [("crashed", "WorkerCrashed")]


def test_a_memory_limit_below_the_apps_own_size_is_refused(app):
    done = write(app).run("worker", "--max-memory", "5", "--metrics-port", "0")
    assert done.returncode == 1
    assert "past --max-memory 5 before it has run a job" in done.stderr
