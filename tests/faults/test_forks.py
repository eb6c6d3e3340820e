import signal

from tests.faults.support import open_gate, send, start, wait_for_note, write
from tests.support import count_states, wait_for_state


def test_parent_and_child_both_go_on_sending_after_a_fork(app):
    write(app)
    printed = app.python("""
        def session():
            return broker.database.query("SELECT pg_backend_pid()")[0][0]

        quick.send(0)
        before = session()
        # So that no retry can hide a connection that the fork has spoilt.
        broker.database.retrying = broker.database.borrow
        child = os.fork()
        for n in range(100):
            quick.send(n)
        if not child:
            sys.exit(session() == before)
        print(os.waitpid(child, 0)[1], session() == before)
    """)
    assert printed == "0 True"
    assert count_states(app.database) == {"ready": 201}


def test_a_jobs_child_process_runs_no_other_job_and_can_be_terminated(app, mode):
    write(
        app,
        """
        import multiprocessing, subprocess

        def child():
            note("child", subprocess.check_output(["echo", "up"], text=True).strip())
            quick.send("from the child")
            wait_for("never")

        @job()
        def forks():
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            wait_for("terminate")
            process.terminate()
            process.join()
            note(subprocess.check_output(["echo", "exit"], text=True).strip(), process.exitcode)
        """,
        budget=3,
    )
    neighbour = send(app, "gated", "a")
    start(app, *mode)
    wait_for_note(app, "start a")
    job = send(app, "forks")
    wait_for_note(app, "ran from the child")
    open_gate(app)
    wait_for_state(app.database, neighbour, "done")
    open_gate(app, "terminate")
    wait_for_state(app.database, job, "done")
    assert app.notes == ["start a", "child up", "ran from the child", "end a", "exit -15"]


def test_a_child_that_outlives_its_worker_does_not_hold_up_the_rescue(app):
    write(
        app,
        """
        @job()
        def forks():
            if not os.path.exists("open"):
                if not os.fork():
                    os.setsid()
                    note("child")
                    wait_for("never")
                    os._exit(0)
                wait_for("never")
        """,
        stale=0.3,
    )
    job = send(app, "forks")
    worker = start(app)
    wait_for_note(app, "child")
    worker.signal(signal.SIGKILL)
    try:
        open_gate(app)
        start(app)
        wait_for_state(app.database, job, "done")
    finally:
        open_gate(app, "never")
