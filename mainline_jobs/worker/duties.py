"""Upkeep. Each duty's `run` does one bounded step and returns the seconds until the next."""

import logging
import random
import time
from dataclasses import dataclass, field

from mainline_jobs.model import Timings
from mainline_jobs.store import Connection, catalog, workers

logger = logging.getLogger("mainline_jobs.worker")

PRUNE_BATCH = 1000


@dataclass
class Rescuer:
    me: str
    timings: Timings
    _last_beat: float = 0.0
    _paused_at: float = 0.0

    def note_beat(self, now: float) -> None:
        """`now` is the database's. A gap is a pause or a clock step, which others may have met too."""
        if self._last_beat and now - self._last_beat > self.timings.silent.total_seconds() / 2:
            self._paused_at = time.monotonic()
        self._last_beat = now

    def run(self, connection: Connection) -> float:
        timings = self.timings
        in_touch_for = time.monotonic() - max(connection.opened_at, self._paused_at)
        judging = in_touch_for > timings.stale.total_seconds()
        dead = workers.rescue(
            connection, self.me, judging=judging, stale=timings.stale, silent=timings.silent
        )
        for worker, jobs in dead.items():
            logger.log(
                logging.WARNING if jobs else logging.INFO, "Rescued the jobs of worker %s: %d.", worker, jobs
            )
        return timings.heartbeat.total_seconds()


@dataclass
class Pruner:
    queue: str
    timings: Timings

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        if workers.prune(connection, self.queue, self.timings.keep, PRUNE_BATCH):
            return time.monotonic() - began  # Half the time at most, which outpaces any one worker.
        return min(self.timings.keep.total_seconds() / 2, random.uniform(4, 6))


class Tidier:
    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        workers.tidy(connection)
        if catalog.route_strays(connection):
            return 0.0
        return max(random.uniform(4, 6), 100 * (time.monotonic() - began))


@dataclass
class DepthReader:
    """Counts for the gauges ahead of time, so that a scrape never waits for the database."""

    queue: str
    latest: tuple[dict[str, int], float | None] = field(default_factory=lambda: ({}, None))

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        self.latest = workers.depth(connection, self.queue)
        # Counting takes as long as the backlog is deep, so count a deep one less often.
        return min(max(1.0, 100 * (time.monotonic() - began)), 60.0)
