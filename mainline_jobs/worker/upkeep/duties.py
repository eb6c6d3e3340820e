"""Upkeep. Each duty's `run` does one bounded step and returns the seconds until the next.

A duty that serves the whole fleet is done by one of a process's groups at a time.
"""

import logging
import random
import time
from dataclasses import dataclass, field
from datetime import timedelta

from mainline_jobs.model import Timings
from mainline_jobs.schedules import Schedule
from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.worker.peers import Peers
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

PRUNE_BATCH = 1000


@dataclass
class Rescuer:
    me: str
    timings: Timings
    peers: Peers | None = None
    _last_beat: float = 0.0
    _paused_at: float = 0.0

    def note_beat(self, now: float) -> None:
        """`now` is the database's. A gap is a pause or a clock step, which others may have met too."""
        if self._last_beat and now - self._last_beat > self.timings.silent.total_seconds() / 2:
            self.note_pause()
        self._last_beat = now

    def note_pause(self) -> None:
        """The group has been silent itself, and must be in touch for a while before it judges others."""
        self._paused_at = time.monotonic()

    def run(self, connection: Connection) -> float:
        timings = self.timings
        in_touch = timedelta(seconds=time.monotonic() - max(connection.opened_at, self._paused_at))
        judging = in_touch > timings.stale
        every = timings.heartbeat.total_seconds()
        # A group that may not judge yet must not use up the turn of one that may.
        if self.peers and not self.peers.take_turn((Rescuer, judging), every):
            return every
        dead = workers.rescue(
            connection,
            self.me,
            judging=judging,
            stale=timings.stale,
            silent=timings.silent,
            in_touch=in_touch,
        )
        for worker, jobs in dead.items():
            logger.log(
                logging.WARNING if jobs else logging.INFO, "Rescued the jobs of worker %s: %d.", worker, jobs
            )
        return every


@dataclass
class Pruner:
    queue: str
    timings: Timings
    peers: Peers | None = None

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        if workers.prune(connection, self.queue, self.timings.keep, PRUNE_BATCH):
            return time.monotonic() - began  # Half the time at most, which outpaces any one worker.
        return min(self.timings.keep.total_seconds() / 2, random.uniform(4, 6) * _crowding(self.peers))


@dataclass
class Tidier:
    peers: Peers

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        if not self.peers.take_turn(Tidier, 4):
            return random.uniform(4, 6)
        workers.tidy(connection)
        more = catalog.route_strays(connection)
        wait = 0.0 if more else max(random.uniform(4, 6), 100 * (time.monotonic() - began))
        self.peers.put_off(Tidier, wait)
        return wait


@dataclass
class Reconciler:
    """Repairs the catalog. It runs only when a heartbeat has found that something changed."""

    peers: Peers

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        if not self.peers.take_turn(Reconciler, 2):
            return float("inf")
        if specs := catalog.reconcile(connection):
            now, firsts = catalog.now(connection), []
            for spec in specs:
                try:
                    firsts.append((spec, Schedule(**spec).after(now)))
                except Exception as error:  # Such as a zone that only a newer deploy's machines have.
                    logger.warning("Left the schedule %s to a worker that can read it: %r", spec, error)
            catalog.reconcile(connection, firsts)
        # A tenth of the time at most, while many groups are entering.
        self.peers.put_off(Reconciler, 9 * (time.monotonic() - began))
        return float("inf")


@dataclass
class DepthReader:
    """Counts for the gauges ahead of time, so that a scrape never waits for the database."""

    queue: str
    peers: Peers | None = None
    latest: tuple[dict[str, int], float | None] = field(default_factory=lambda: ({}, None))

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        self.latest = workers.depth(connection, self.queue)
        # Counting takes as long as the backlog is deep, so count a deep one less often.
        return min(max(_crowding(self.peers), 100 * (time.monotonic() - began)), 60.0)


def _crowding(peers: Peers | None) -> float:
    return peers.crowding if peers else 1.0
