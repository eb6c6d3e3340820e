"""A worker as a whole process: its signals, and its exit or replacement."""

import atexit
import gc
import logging
import os
import signal
import sys
import time
from typing import NoReturn

from dramatiq.threading import is_gevent_active

from mainline_jobs.execution.claim import Claim
from mainline_jobs.worker import forks
from mainline_jobs.worker.process import Worker
from mainline_middleware import flush_traces, safe_logger

logger = safe_logger("mainline_jobs.worker")

# With the boot, a wholly stuck queue works again within 30 s even while other groups drain.
_GRACE_WHEN_STUCK = 15.0


def run(worker: Worker, *, grace: float, metrics_port: int | None, metrics_host: str) -> NoReturn:
    signals: list[int] = []
    forked: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals.append(number))
    # Or a job could not terminate its own multiprocessing children. Ctrl-C reaches those too, and is
    # still left to the grace.
    os.register_at_fork(after_in_child=_die_on_sigterm)
    if is_gevent_active():
        from mainline_jobs.worker import hub

        def on_stuck(claim: Claim) -> NoReturn:
            worker.abandon_all(claim)
            _end(signals, forked, replace=True, clean=False)

        hub.watch(worker, on_stuck)

    worker.start(metrics_port, metrics_host)
    forked += forks.start(worker.broker)
    gc.freeze()  # What the app has imported is here to stay, and collections need not walk it.
    replace = False
    while not signals and not replace:
        time.sleep(0.25)
        replace = worker.must_be_replaced()

    if not replace:
        logger.info(
            "Stopping: running jobs have %g s to finish. Press Ctrl-C again to hand them back now.", grace
        )
    # Only from the keyboard: supervisors often send SIGTERM both to the process and to its group.
    clean = worker.stop(
        min(grace, _GRACE_WHEN_STUCK) if replace else grace, hurry=lambda: signals.count(signal.SIGINT) > 1
    )
    flush_traces()
    _end(signals, forked, replace=replace, clean=clean)


def _die_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end(signals: list[int], forked: list[int], *, replace: bool, clean: bool) -> NoReturn:
    forks.stop(forked)
    if replace and not signals:
        logger.warning("Replacing this worker, to free its stuck threads.")
        _flush_output()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    logger.info("Stopped.")
    if clean:
        atexit._run_exitfuncs()
    _flush_output()
    # Not sys.exit: it would wait for the app's threads, and close connections while jobs may still run.
    os._exit(0)


def _flush_output() -> None:
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
