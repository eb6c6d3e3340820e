"""Jobs reach their time limit inside a library that is not written to survive that."""

from tests.faults.support import open_gate, send, start, wait_for_note, write
from tests.support import count_states, endings, wait_for_state, wait_until

LIBRARY = """
import threading, time

lock, free = threading.Lock(), list(range(4))

def sleeps():
    lock.acquire()
    time.sleep(0.002)
    lock.release()

def computes():
    lock.acquire()
    sum(number for number in range(5000))
    lock.release()

def borrow():
    item = free.pop()
    time.sleep(0.002)
    return item

def give_back(item):
    time.sleep(0.002)
    free.append(item)

def never_returns():
    while True:
        time.sleep(0.01)

def waits_long():
    lock.acquire()
    try:
        never_returns()
    finally:
        lock.release()
"""

JOBS = f"""
import sysconfig, types

library = types.ModuleType("library")
exec(compile({LIBRARY!r}, sysconfig.get_path("purelib") + "/library.py", "exec"), vars(library))

@job(time_limit=30, max_retries=0)
def calls(name):
    while True:
        getattr(library, name)()

@job(time_limit=30, max_retries=0)
def borrows():
    while True:
        item = library.borrow()
        try:
            library.sleeps()
        finally:
            library.give_back(item)

@job()
def holds():
    with library.lock:
        note("holding")
        wait_for("open")

@job()
def looks():
    note(library.lock.locked(), sorted(library.free))
"""


def assert_timed_out_and_left_nothing(app, jobs):
    wait_until(lambda: count_states(app.database).keys() <= {"dead", "done"})
    assert {ending for job in jobs for ending in endings(app.database, job)} == {
        ("dead", "TimeLimitExceeded")
    }
    wait_for_state(app.database, send(app, "looks"), "done")
    assert app.notes[-1] == "False [0, 1, 2, 3]"


def test_jobs_that_time_out_inside_a_library_leave_it_usable(app, mode):
    worker = start(write(app, JOBS, budget=4, stuck=30), *mode)
    jobs = [send(app, "calls", name) for name in ("sleeps", "computes") for _ in range(8)]
    jobs += [send(app, "borrows") for _ in range(12)]
    jobs.append(send(app, "calls", "never_returns"))
    assert_timed_out_and_left_nothing(app, jobs)
    assert len(worker.pids) == 1


def test_a_job_that_waits_for_a_librarys_lock_long_past_its_limit_does_not_leak_it(app):
    worker = start(write(app, JOBS, stuck=1))
    send(app, "holds")
    wait_for_note(app, "holding")
    job = send(app, "calls", "waits_long")
    # With no successor possible, the next job runs in this process.
    (app.folder / "app.py").write_text("raise SystemExit(1)")
    worker.wait_for_log("Stuck past the time limit")
    open_gate(app)
    assert_timed_out_and_left_nothing(app, [job])
