import signal

from tests.faults.support import (
    groups,
    open_gate,
    send,
    start,
    wait_for_note,
    wait_to_be_judged,
    write,
)
from tests.support import endings, job_row, wait_for_state, wait_until


def terminate(app, worker):
    worker.signal(signal.SIGTERM)
    wait_until(lambda: app.database.query("SELECT 1 FROM dramatiq.worker WHERE stopping"))


def test_sigterm_stops_the_claims_and_lets_running_jobs_finish(app, mode):
    write(app)
    running = send(app, "gated", "a")
    worker = start(app, *mode)
    wait_for_note(app, "start a")
    terminate(app, worker)
    waiting = send(app, "quick", "b")
    open_gate(app)

    assert worker.wait() == 0
    assert endings(app.database, running) == [("done", None)]
    assert job_row(app.database, waiting)["worker"] is None
    assert groups(app.database) == []


def test_a_job_past_the_grace_unwinds_and_goes_back_without_losing_an_attempt(app, mode):
    write(
        app,
        """
        @job(max_retries=0)
        def long():
            try:
                note("start")
                wait_for("never")
            finally:
                note("unwound")
        """,
    )
    job = send(app, "long")
    worker = start(app, *mode, "--grace", "0.1")
    wait_for_note(app, "start")
    worker.signal(signal.SIGTERM)

    assert worker.wait() == 0
    assert app.notes == ["start", "unwound"]
    assert job_row(app.database, job).items() >= {"state": "ready", "attempt": 1, "crashes": 0}.items()
    assert endings(app.database, job) == [("interrupted", None)]


def test_a_job_that_will_not_stop_goes_back_only_once_its_process_has_gone(app, mode):
    write(
        app,
        """
        class Lingers(dramatiq.Middleware):
            def after_worker_shutdown(self, broker, worker):
                note("lingering")
                wait_for("exit")

        broker.add_middleware(Lingers())

        @job(max_retries=0)
        def stubborn():
            note("start")
            while not os.path.exists("exit"):
                try:
                    wait_for("never")
                except BaseException:
                    pass
        """,
        stale=0.3,
    )
    job = send(app, "stubborn")
    worker = start(app, *mode, "--grace", "0")
    wait_for_note(app, "start")
    other = start(app)
    worker.signal(signal.SIGTERM)
    wait_for_note(app, "lingering")
    # Even if it then falls silent.
    worker.signal(signal.SIGSTOP)
    wait_to_be_judged(app.database, worker, other, seconds=0.7)
    assert endings(app.database, job) == []

    open_gate(app, "exit")
    worker.signal(signal.SIGCONT)
    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("interrupted", None), ("done", None)]
    assert job_row(app.database, job).items() >= {"attempt": 1, "crashes": 0}.items()


def test_a_worker_that_is_killed_while_shutting_down_charges_no_crash(app, mode):
    write(app, stale=0.3)
    job = send(app, "gated", "a")
    worker = start(app, *mode)
    wait_for_note(app, "start a")
    terminate(app, worker)
    worker.kill()
    open_gate(app)
    start(app)

    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("interrupted", None), ("done", None)]
    assert job_row(app.database, job)["crashes"] == 0


def test_under_gevent_other_jobs_go_on_while_one_waits_for_a_row_lock(app):
    write(
        app,
        """
        import psycopg2

        @job()
        def waits():
            with psycopg2.connect(os.environ["DATABASE_URL"]) as connection:
                connection.cursor().execute("UPDATE counter SET n = n + 1")
        """,
    )
    app.database.query("CREATE TABLE counter AS SELECT 0 AS n")
    start(app, "--gevent")
    with app.database.connect() as holder:
        holder.query("BEGIN; SELECT FROM counter FOR UPDATE")
        job = send(app, "waits")
        blocked = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
        wait_until(lambda: app.database.query(blocked, holder.query("SELECT pg_backend_pid()")[0]))
        wait_for_state(app.database, send(app, "quick", "a"), "done")
    wait_for_state(app.database, job, "done")
