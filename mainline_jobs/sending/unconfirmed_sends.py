"""Sends that may or may not have committed, because the database's reply was lost.

Sending a finished job's message runs it again. A retried send must not do that to a job which its first try
stored, and which has finished since. So it tells the database how long ago that try was.
"""

import time
from collections.abc import Callable


def _none() -> float:
    return 0.0


class UnconfirmedSends:
    """When each unconfirmed send was first tried, by the id of its first job."""

    def __init__(self) -> None:
        self._first_tried: dict[str, float] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._first_tried

    def begin(self, id: str) -> Callable[[], float]:
        """Note a try, and return a function that says how long ago its jobs may already have been stored.

        That is 0 on a first try. Later it is the time since the first, plus a second for the network.
        """
        if (tried := self._first_tried.get(id)) is not None:
            return lambda: time.monotonic() - tried + 1
        if len(self._first_tried) >= 10_000:
            self._first_tried.clear()
        self._first_tried[id] = time.monotonic()
        return _none

    def end(self, id: str) -> None:
        self._first_tried.pop(id, None)
