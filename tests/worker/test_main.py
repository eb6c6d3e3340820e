import signal

from tests.faults.support import send, start, wait_for_note, write
from tests.support import endings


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


def test_a_clean_exit_runs_the_apps_exit_handlers_and_does_not_wait_for_its_threads(app):
    write(
        app,
        """
        import atexit, threading
        atexit.register(note, "exit handler")
        threading.Thread(target=wait_for, args=["never"]).start()
        """,
    )
    worker = start(app)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert app.notes == ["exit handler"]
