"""Pacing and logging for a loop that must outlast any failure."""

import random
import time

from mainline_jobs.errors import DatabaseUnavailable, MainlineError
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

_REMIND_EVERY = 30.0


class Outage:
    """Logs a run of failures when it begins, every 30 s and when it ends. `what` begins each line."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._began: float | None = None
        self._logged = 0.0

    def note(self, error: Exception) -> float:
        """Record a failure, and return the seconds to wait before the next try."""
        now = time.monotonic()
        first = self._began is None
        if first or now - self._logged > _REMIND_EVERY:
            self._began = self._began or now
            self._logged = now
            logger.warning("%s: %s", self._what, error, exc_info=not isinstance(error, MainlineError))
        if not isinstance(error, DatabaseUnavailable):
            return 1.0
        # No backing off: work must resume within two seconds however long the database was down.
        return 0.0 if first else random.uniform(0.1, 0.4)

    def end(self) -> None:
        if self._began is not None:
            logger.info("Recovered after %.1f s from: %s.", time.monotonic() - self._began, self._what)
            self._began = None
