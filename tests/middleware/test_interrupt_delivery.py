"""Jobs that do little but take shared locks are interrupted, and leave those locks free."""

import logging
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import QueueHandler

import pytest
from dramatiq.middleware import TimeLimitExceeded

from mainline_middleware.safe_points import is_safe
from tests.middleware.support import PATIENCE, until


def logs(handler):
    logger = logging.Logger("busy")
    logger.addHandler(handler)
    return lambda: logger.warning("still here")


def passes_items():
    items = queue.Queue()
    return lambda: (items.put(1), items.get())


def sets_an_event():
    event = threading.Event()
    return lambda: (event.set(), event.wait(0.001), event.clear())


def holds(lock):
    def step():
        with lock:
            time.sleep(0)

    return step


STEPS = {
    "logging to a file": lambda: logs(logging.FileHandler(os.devnull)),
    "logging to a queue": lambda: logs(QueueHandler(queue.SimpleQueue())),
    "Queue": passes_items,
    "Event": sets_an_event,
    "Lock": lambda: holds(threading.Lock()),
    "Condition": lambda: holds(threading.Condition()),
}


def outcomes(app, body, jobs=1, **options):
    """Run jobs side by side, on threads that a leaked lock cannot keep from exiting."""
    work, errors = app.actor(body, actor_name=f"work{len(app.broker.actors)}", **options), []

    def run():
        try:
            errors.append(app.run(app.job(work)))
        except BaseException as error:
            errors.append(type(error))

    for _ in range(jobs):
        threading.Thread(target=run, daemon=True).start()
    until(lambda: len(errors) == jobs)
    return errors


def forever(step):
    def body():
        while True:
            step()

    return body


@pytest.mark.parametrize("name", STEPS)
def test_an_interrupt_leaks_no_lock(app, name):
    step = STEPS[name]()
    for _ in range(3):
        assert outcomes(app, forever(step), jobs=4, time_limit=5) == [TimeLimitExceeded] * 4
    assert outcomes(app, lambda: step() and None) == [None]


def test_a_job_that_polls_a_lock_which_it_never_gets_is_interrupted(app):
    empty, taken = threading.Semaphore(0), threading.Lock()
    taken.acquire()
    for step in (lambda: empty.acquire(timeout=0.002), lambda: taken.acquire(timeout=0.002)):
        assert outcomes(app, forever(step), time_limit=10) == [TimeLimitExceeded]


def test_a_job_that_never_comes_out_of_an_executors_map_is_interrupted(app):
    finished = []
    with ThreadPoolExecutor(1) as pool:

        def body():
            list(pool.map(lambda _: finished.append(time.sleep(0.01)), range(100 * PATIENCE)))

        assert outcomes(app, body, time_limit=100) == [TimeLimitExceeded]
        pool.shutdown(cancel_futures=True)  # `map` leaves them if it is interrupted while it submits.
    assert len(finished) < 100 * PATIENCE


def test_a_log_handler_that_never_returns_is_interrupted_and_its_lock_is_freed(app):
    class Retrying(logging.Handler):
        def emit(self, record):
            while record.msg == "undeliverable":
                time.sleep(0.001)

    logger = logging.Logger("busy")
    logger.addHandler(Retrying())
    assert outcomes(app, lambda: logger.error("undeliverable"), time_limit=10) == [TimeLimitExceeded]
    assert outcomes(app, lambda: logger.error("fine")) == [None]


def test_an_interrupt_that_a_finalizer_drops_is_raised_again(script):
    done = script("""
        from dramatiq.middleware import TimeLimitExceeded

        class Slow:
            def __del__(self):
                spin()

        app = App()
        work = app.actor(lambda: (Slow() and None, spin()), actor_name="work", time_limit=10)
        work.send()
        app.settle(1)
        app.stop()
        assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded]
    """)
    assert "Exception ignored" not in done.stderr


def test_only_clean_up_is_taken_for_clean_up():
    def job():
        yield is_safe(sys._getframe())
        try:
            with suppress(KeyError):
                for _ in range(1):
                    yield is_safe(sys._getframe())
            {}.pop("missing")
        except KeyError:
            yield is_safe(sys._getframe())
        finally:
            yield (lambda: is_safe(sys._getframe()))()
        yield is_safe(sys._getframe())

    assert list(job()) == [True, True, False, False, True]
