import signal
import threading
import traceback

from mainline_middleware import Job
from tests.faults.support import send, start, wait_for_note, write
from tests.support import endings, wait_until


def test_a_second_ctrl_c_ends_the_grace(app):
    write(app)
    job = send(app, "gated", "a")
    worker = start(app, "--grace", "3600")
    wait_for_note(app, "start a")
    worker.signal(signal.SIGINT)
    worker.wait_for_log("Press Ctrl-C again")
    worker.signal(signal.SIGINT)
    assert worker.wait() == 0
    assert endings(app.database, job) == [("interrupted", None)]


def test_a_clean_exit_runs_the_apps_exit_handlers_and_does_not_wait_for_its_threads(app, mode):
    write(
        app,
        """
        import atexit, threading
        atexit.register(note, "exit handler")
        threading.Thread(target=wait_for, args=["never"]).start()
        """,
    )
    worker = start(app, *mode)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert app.notes == ["exit handler"]
    assert worker.log.endswith("Stopped.\n")


def test_a_job_may_end_just_as_the_grace_does(routed, start_worker, database, monkeypatch):
    gate = threading.Event()
    message = routed(actor_name="job")(lambda: gate.wait()).send()
    worker = start_worker()
    [claim] = wait_until(lambda: [claim for claim in worker.consumers["work"].running() if claim.job])

    def end_meanwhile(job):
        # After the shutdown has found the job running, and before it interrupts it.
        if [f.name for f in traceback.extract_stack() if f.name in ("stop", "wait_until")][-1:] == ["stop"]:
            gate.set()
            wait_until(lambda: claim.job is None)
        return 0.0

    monkeypatch.setattr(Job, "overdue", end_meanwhile)
    assert worker.stop(grace=0)
    assert endings(database, message) == [("done", None)]
