import signal

from mainline_jobs.model import Outcome
from mainline_jobs.store import claims, workers
from tests.faults.support import (
    groups,
    open_gate,
    pipe,
    send,
    start,
    timings,
    wait_for_heartbeats,
    wait_for_note,
    wait_to_be_judged,
    write,
)
from tests.store.claiming import claim_one
from tests.support import COMMAND, count_states, endings, job_row, wait_for_state, wait_until


def test_a_killed_workers_jobs_run_again_on_a_replacement_with_its_host_and_pid(app, mode):
    # As in a container. The pid is borrowed from the first worker, since no test can choose its own.
    write(
        app,
        """
        from mainline_jobs.store import workers
        identity = workers.Identity
        if pid := os.environ.get("SAME_PID"):
            workers.Identity = lambda *given, **named: identity(*given, **named, pid=int(pid))
        """,
    )
    jobs = [send(app, "gated", name) for name in "ab"]
    first = start(app, *mode)
    wait_until(lambda: len(app.notes) == 2)
    first.kill()
    open_gate(app)
    app.worker(*mode, SAME_PID=str(first.pid))

    for job in jobs:
        wait_for_state(app.database, job, "done")
        assert endings(app.database, job) == [("crashed", "WorkerCrashed"), ("done", None)]
        assert job_row(app.database, job)["attempt"] == 1
    assert groups(app.database) == [first.pid]


def test_a_job_that_kills_its_process_is_dead_at_its_third_crash_and_its_neighbours_finish(app, mode):
    write(
        app,
        """
        def noted(word):
            return os.path.exists("notes") and f"{word} {os.getpid()}\\n" in open("notes").read()

        @job()
        def neighbour(name):
            note(name, os.getpid())
            # Long enough to be caught by a killer that runs beside it.
            time.sleep(0.3)
            while noted("killer"):
                time.sleep(0.01)

        @job()
        def killer():
            note("killer", os.getpid())
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        budget=3,
        stale=0.3,
    )
    first, killer, last = send(app, "neighbour", "a"), send(app, "killer"), send(app, "neighbour", "b")

    def supervise():
        if not app.processes or app.processes[-1].popen.poll() is not None:
            app.start([*COMMAND, "worker", *mode])
        return count_states(app.database).keys() <= {"done", "dead"}

    wait_until(supervise, timeout=60)
    assert endings(app.database, killer) == [("crashed", "WorkerCrashed")] * 3 + [("dead", "WorkerCrashed")]
    [(reason,)] = app.database.query("SELECT error FROM dramatiq.history WHERE ending = 'dead'")
    assert "crashed 3 times" in reason
    for neighbour in (first, last):
        assert [ending for ending, _ in endings(app.database, neighbour)] == ["crashed", "crashed", "done"]


def test_a_job_that_holds_the_gil_or_the_hub_runs_once(app, mode):
    write(
        app,
        f"""
        @job()
        def hog():
            note("hog")
            block_in_c("pipe", hold_gil={not mode})
        """,
        stale=0.4,
    )
    let_go = pipe(app)
    job = send(app, "hog")
    holder = start(app, *mode)
    wait_for_note(app, "hog")
    wait_to_be_judged(app.database, holder, start(app), seconds=1)
    assert endings(app.database, job) == []

    let_go()
    wait_for_state(app.database, job, "done")
    assert app.notes == ["hog"]


def test_a_frozen_worker_is_rescued_and_on_thawing_drops_its_outcomes_and_stops_its_jobs(app, mode):
    write(
        app,
        """
        @job(max_retries=0)
        def fails_if_frozen():
            note("start")
            if os.environ.get("FROZEN"):
                wait_for("open")
                raise ValueError("too late")
            wait_for("finish")

        @job()
        def endless():
            try:
                note("endless")
                wait_for("never")
            except dramatiq.middleware.Shutdown:
                note("interrupted in", os.getpid())
                raise
        """,
        stale=0.3,
        silent=2,
    )
    job = send(app, "fails_if_frozen")
    endless = send(app, "endless")
    frozen = start(app, *mode, FROZEN="yes")
    wait_until(lambda: len(app.notes) == 2)
    frozen.signal(signal.SIGSTOP)
    start(app)
    wait_for_note(app, "start", times=2)

    open_gate(app)
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_log(f"Dropped the late outcome of job {job}")
    wait_for_note(app, f"interrupted in {frozen.pid}")
    frozen.wait_for_log(f"Dropped the late outcome of job {endless}")
    wait_until(lambda: count_states(app.database) == {"running": 2})
    open_gate(app, "finish")
    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("crashed", "WorkerCrashed"), ("done", None)]
    wait_until(lambda: frozen.pid in groups(app.database), what="the thawed worker to join again")


def test_groups_that_were_frozen_together_do_not_rescue_each_other(app):
    write(app, queues="abcd", silent=1.5)
    jobs = [send(app, "gated", queue, queue=queue) for queue in "abcd"]
    worker = start(app)
    wait_until(lambda: len(app.notes) == 4)
    wait_for_heartbeats(app.database, 1)
    worker.signal(signal.SIGSTOP)
    all_silent = "SELECT max(heartbeat_at) < now() - interval '1.6 s' FROM dramatiq.worker"
    wait_until(lambda: app.database.query(all_silent)[0][0])
    worker.signal(signal.SIGCONT)
    wait_for_heartbeats(app.database, 0.3)
    assert [endings(app.database, job) for job in jobs] == [[]] * 4


def test_a_done_job_stays_done_when_a_rescue_races_its_success(app):
    database, now = app.database, timings(stale=0, silent=0)
    job = send(app, "quick", "a")
    me = workers.Identity("work")
    with database.connect() as owner, database.connect() as rescuer:
        epoch = workers.enter(owner, me, epoch=0, budget=1, routes={})
        success = Outcome(job, claim_one(owner, me, epoch, "quick"), "done")
        # With an old epoch it does not lock its own row, so the rescue gets as far as the job's.
        owner.query("BEGIN")
        claims.trip(owner, claims.Request(me.id, epoch - 1, "work"), [success])
        limits = {"judging": True, "stale": now.stale, "silent": now.silent}
        assert workers.rescue(rescuer, "other", **limits) == {}
        owner.query("COMMIT")
        assert workers.rescue(rescuer, "other", **limits) == {me.id: 0}
    assert endings(database, job) == [("done", None)]
