"""The job that every peer runs, and the record of when each one started."""

import threading
import time
from array import array

STEPS = 5  # In a job, for the peers that store steps.

_starts = array("d")
_remaining = iter(())
begun = threading.Event()
over = threading.Event()


def expect(count: int) -> None:
    global _starts, _remaining
    _starts = array("d", bytes(8 * count))
    _remaining = iter(range(count - 1, -1, -1))


def job(n: int) -> None:
    _starts[n] = time.monotonic()
    if next(_remaining, 0) == 0:
        over.set()
    elif not begun.is_set():
        begun.set()


def echo(n: int) -> int:
    return n


async def async_job(n: int) -> None:
    job(n)


def starts(cap: float) -> list[float]:
    """Each job's start, or 0 if it has none, once all have run or `cap` seconds after the first."""
    begun.wait()
    over.wait(cap)
    return _starts.tolist()
