"""The functions that Dramatiq middleware asks to have run in processes of their own."""

import importlib
import os
import posix
import signal
import sys
from collections.abc import Sequence

import dramatiq

from mainline_jobs.worker.process.worker import log_to_stderr, wait_until
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

_UNWIND = 1.0


def start(broker: dramatiq.Broker) -> list[int]:
    """Start each fork in a new interpreter, free of this one's threads, sockets and gevent patches."""
    command = [sys.executable, "-m", __name__]
    return [
        os.posix_spawn(sys.executable, [*command, fork.__module__, fork.__name__], os.environ)
        for middleware in broker.middleware
        for fork in middleware.forks
    ]


def stop(pids: Sequence[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in filter(_running, pids):
            os.kill(pid, number)
        wait_until(lambda: not any(map(_running, pids)), _UNWIND)


def _running(pid: int) -> bool:
    # Not through os or subprocess, whose gevent versions need the hub, which a stuck job may hold.
    try:
        return posix.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def _run(module: str, name: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    function = getattr(importlib.import_module(module), name)
    log_to_stderr()
    try:
        code = function()
    except Exception:
        logger.exception("The middleware's fork %s.%s failed, and is not started again.", module, name)
        sys.exit(1)
    logger.info("The middleware's fork %s.%s has returned %r.", module, name, code)


if __name__ == "__main__":
    _run(*sys.argv[1:])
