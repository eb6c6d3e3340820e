"""However a worker ends, it ends in time and takes its programs with it."""

import os
import signal

import psutil
import pytest

from tests.faults.support import groups, open_gate, pipe, send, start, wait_for_note, write
from tests.support import COMMAND, endings, wait_for_state, wait_until

WEDGES = """
import logging, subprocess

@job()
def leaves():
    deaf = ["sh", "-c", "trap '' TERM; exec sleep 600"]
    ways = {"env": {}}, {"process_group": 0}, {"start_new_session": True}
    ways = ways if "gevent" not in sys.modules else (ways[0], {"preexec_fn": os.setpgrp}, ways[2])
    note(*(subprocess.Popen(deaf, **way).pid for way in ways))

@job()
def wedges(how):
    note("wedging")
    if how == "lock":
        logging.root.handlers[0].acquire()
        wait_for("never")
    block_in_c("pipe", hold_gil=how == "gil")
"""


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def leave_programs(app, request):
    """Returns the pids of two programs in the worker's session, and of one with its own."""

    def leave():
        wait_for_state(app.database, send(app, "leaves"), "done")
        *ours, apart = map(int, app.notes[0].split())
        request.addfinalizer(psutil.Process(apart).kill)
        return ours, apart

    return leave


@pytest.mark.parametrize(
    ("how", "options"), [("lock", []), ("lock", ["--gevent"]), ("gil", []), ("hub", ["--gevent"])]
)
def test_a_wedged_worker_obeys_sigterm(app, leave_programs, how, options):
    write(app, WEDGES)
    pipe(app)
    worker = start(app, *options, "--grace", "0.1")
    ours, apart = leave_programs()
    send(app, "wedges", how)
    wait_for_note(app, "wedging")
    worker.signal(signal.SIGTERM)

    assert worker.wait() == 0
    assert [running(pid) for pid in (worker.pid, *ours, apart)] == [False, False, False, True]


def test_a_killed_supervisor_takes_its_wedged_worker_and_the_programs_with_it(app, leave_programs, mode):
    write(app, WEDGES)
    pipe(app)
    worker = start(app, *mode)
    family = [process.pid for process in psutil.Process(worker.popen.pid).children()]
    ours, apart = leave_programs()
    send(app, "wedges", "gil")
    wait_for_note(app, "wedging")
    os.killpg(worker.popen.pid, signal.SIGKILL)

    wait_until(lambda: not any(map(running, family + ours)))
    assert worker.pid in family
    assert running(apart)


def test_a_worker_that_dies_is_replaced_on_its_port_and_its_programs_end_first(app, leave_programs, mode):
    # Only its successor's word can have the job rescued this soon.
    write(app, WEDGES, stale=3600)
    worker = start(app, *mode)
    ours, _ = leave_programs()
    job = send(app, "gated", "a")
    wait_for_note(app, "start a")
    os.kill(first := worker.pid, signal.SIGKILL)

    wait_for_note(app, "start a", times=2)
    assert not any(map(running, ours))
    assert f"Worker {first} was ended by signal 9" in worker.log
    assert worker.get("/healthz") == (200, "ok\n")
    open_gate(app)
    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("crashed", "WorkerCrashed"), ("done", None)]


def test_sigterm_ends_a_worker_that_hangs_as_it_boots(app):
    write(app, 'note("importing"); wait_for("never")')
    worker = app.start([*COMMAND, "worker"])
    wait_for_note(app, "importing")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_signal_that_the_app_does_not_handle_does_nothing_even_while_it_boots(app, mode):
    source = """
    import faulthandler, subprocess
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # A dump of a running thread can crash Python.
    note("importing")
    wait_for("imported")

    @job()
    def starts():
        note("program", subprocess.run(["sh", "-c", "kill -USR1 $$"]).returncode)
    """
    write(app, source)
    job = send(app, "gated", "a")
    worker = app.start([*COMMAND, "worker", "--metrics-port", "0", *mode])
    wait_for_note(app, "importing")
    worker.signal(signal.SIGUSR1)
    open_gate(app, "imported")
    wait_for_note(app, "start a")
    worker.signal(signal.SIGUSR1)
    # faulthandler prints nothing if the kernel gives the signal to a thread that Python has not set up yet.
    wait_until(lambda: worker.signal(signal.SIGUSR2) or "most recent call first" in worker.log)

    open_gate(app)
    send(app, "starts")
    wait_for_note(app, f"program {-signal.SIGUSR1}")
    wait_for_state(app.database, job, "done")
    assert (endings(app.database, job), len(worker.pids)) == ([("done", None)], 1)


def test_a_hangup_lets_jobs_finish_and_sigquit_hands_them_back_with_no_crash_charged(app):
    write(app, '@job()\ndef waits():\n    note("waiting")\n    wait_for("never")')
    finishes, waits = send(app, "gated", "a"), send(app, "waits")
    worker = start(app, "--grace", "3600")
    wait_until(lambda: len(app.notes) == 2)
    worker.signal(signal.SIGHUP)
    os.kill(worker.pid, signal.SIGHUP)  # As a service manager does, which signals every process.
    worker.wait_for_log("Stopping")
    open_gate(app)
    wait_for_state(app.database, finishes, "done")
    worker.signal(signal.SIGQUIT)
    assert worker.wait() == 0
    assert endings(app.database, waits) == [("interrupted", None)]


def test_the_apps_own_signals_reach_it_and_ctrl_z_suspends_it(app):
    write(app, 'signal.signal(signal.SIGUSR1, lambda *_: note("usr1"))')
    worker = start(app)
    worker.signal(signal.SIGUSR1)
    wait_for_note(app, "usr1")
    worker.signal(signal.SIGTSTP)
    for pid in (worker.pid, worker.popen.pid):
        wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    worker.popen.send_signal(signal.SIGCONT)
    wait_for_state(app.database, send(app, "quick", "a"), "done")
    assert groups(app.database) == worker.pids
