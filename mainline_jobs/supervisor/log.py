"""The supervisor's log lines, in the form that a worker's have by default."""

import os
import select
import time
from contextlib import suppress


def log(level: str, text: str) -> None:
    """A line is dropped if standard error is full: a log that nobody reads must not hold up a signal."""
    now = time.time()
    stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
    with suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"{stamp} {level} mainline_jobs.supervisor: {text}\n".encode(errors="replace"))
