"""A worker as a supervised process: its signals, its start and its exit."""

import atexit
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

from dramatiq.threading import is_gevent_active

from mainline_jobs.execution.claim import Claim
from mainline_jobs.supervisor.link import TIME_TO_EXIT
from mainline_jobs.worker.process import forks
from mainline_jobs.worker.process.signals import note_stop_signals
from mainline_jobs.worker.process.supervisor_client import SupervisorClient
from mainline_jobs.worker.process.worker import Worker
from mainline_middleware import flush_traces, safe_logger

logger = safe_logger("mainline_jobs.worker")

# How long an exit waits for the app's own threads.
_THREADS_PATIENCE = 0.5


def run(
    worker: Worker,
    client: SupervisorClient,
    signals: list[int],
    *,
    grace: float,
    metrics_port: int | None,
    metrics_host: str,
) -> NoReturn:
    """Boot the worker, run it until it is stopped or replaced, and exit the process.

    Stop signals are added to `signals`, which the supervisor's client reads too.
    """
    note_stop_signals(signals)
    if is_gevent_active():
        _watch_the_hub(worker, client)

    worker.boot(metrics_port, metrics_host)
    client.start()
    while not client.may_start.wait(0.05):
        if signals:
            _exit_cleanly()
    worker.open()
    gc.freeze()  # What the app has imported is here to stay, and collections need not walk it.
    client.working = True
    forked = _work(worker, client, signals)

    if signals:
        worker.drain()
        logger.info(
            "Stopping: running jobs have %g s to finish. Press Ctrl-C again to hand them back now.", grace
        )
    client.stopping = True
    clean = worker.stop(grace, hurry=lambda: client.instructions.hurry)
    flush_traces()
    forks.stop(forked)
    logger.info("Stopped." if signals else "Stopped, and replaced.")
    client.announce_exit(grace + TIME_TO_EXIT)
    if clean:
        _exit_cleanly()
    # Frozen jobs are charged a crash, so that one which freezes every time is dead in the end.
    _exit_at_once(int(not signals and any(group.health.stall for group in worker.groups)))


def _work(worker: Worker, client: SupervisorClient, signals: list[int]) -> list[int]:
    """Wait for a signal, or for the last job of a replaced worker. Returns the pids of the running forks."""
    forked: list[int] = []
    explained = False
    while True:
        client.changed.clear()
        instructions, done = client.instructions, client.done
        if instructions.forks and not instructions.retire and not client.forks:
            client.forks = True
            forked = forks.start(worker.broker)
        elif instructions.retire and client.forks:
            forks.stop(forked)
            forked, client.forks = [], False
        if client.reason and not explained:
            explained = True
            logger.error("%s. A successor takes over, and the other jobs finish here.", client.reason)
        if signals or done:
            return forked
        client.changed.wait(2)  # Python runs a signal's handler only when this thread is awake.


def _watch_the_hub(worker: Worker, client: SupervisorClient) -> None:
    from mainline_jobs.worker.process import gevent_hub

    def on_stuck(claim: Claim) -> NoReturn:
        client.announce_exit(TIME_TO_EXIT)
        worker.abandon_all(claim)
        _exit_at_once(0)

    gevent_hub.watch(worker, on_stuck)


def _exit_cleanly() -> NoReturn:
    """Exit as Python does, with the app's exit handlers, but without waiting long for the app's threads.

    Python waits for those before it calls any handler, and goes on if a signal interrupts that wait.
    """

    def stop_waiting(number: int, frame: object) -> NoReturn:
        sys.unraisablehook = lambda unraisable: None
        sys.exit(0)

    signal.signal(signal.SIGALRM, stop_waiting)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # The last to be registered is called first.
    signal.setitimer(signal.ITIMER_REAL, _THREADS_PATIENCE, _THREADS_PATIENCE)
    sys.exit(0)


def _exit_at_once(code: int) -> NoReturn:
    """Exit without clean-up, which would close the connections and let others rescue jobs that still run."""
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
