import fcntl
import signal

import pytest

from tests.faults.support import pipe, send, start, wait_for_note, write
from tests.support import wait_until

SIDECAR = """
import fcntl

def sidecar():
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            note("started")
            wait_for("never")
        finally:
            note("stopping")
            wait_for("never")

class WithSidecar(dramatiq.Middleware):
    forks = [sidecar]

broker.add_middleware(WithSidecar())

@job(time_limit=100, max_retries=0)
def blocks():
    block_in_c("pipe")
"""


def has_exited(app):
    with (app.folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


@pytest.mark.dramatiq
@pytest.mark.parametrize(
    ("number", "mode"), [(signal.SIGTERM, []), (signal.SIGTERM, ["--gevent"]), (signal.SIGKILL, [])]
)
def test_a_middlewares_fork_runs_for_as_long_as_its_worker(app, number, mode):
    worker = start(write(app, SIDECAR), *mode)
    wait_for_note(app, "started")
    assert not has_exited(app)
    worker.signal(number)
    wait_until(lambda: has_exited(app))
    assert app.notes == ["started", "stopping"]


@pytest.mark.parametrize("mode", [[], ["--gevent"]])
def test_a_worker_that_is_replaced_ends_its_fork_before_its_successor_starts_the_next(app, mode):
    write(app, SIDECAR, stuck=0.2)
    pipe(app)
    start(app, *mode)
    wait_for_note(app, "started")
    send(app, "blocks")
    wait_for_note(app, "started", times=2)
    assert app.notes == ["started", "stopping", "started"]


def test_a_forks_log_and_its_failure_are_in_the_workers_output(app):
    source = """
    import logging

    def sidecar():
        logging.getLogger("side").info("up")
        raise LookupError

    broker.add_middleware(type("WithSidecar", (dramatiq.Middleware,), {"forks": [sidecar]})())
    """
    worker = start(write(app, source))
    worker.wait_for_log(r"(?s)INFO side: up.*ERROR .* fork app.sidecar failed.*LookupError")
    send(app, "quick", "a")
    wait_for_note(app, "ran a")
