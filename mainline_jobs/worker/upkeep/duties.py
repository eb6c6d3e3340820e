"""Upkeep, done once for all of a process's groups.

Each duty's `run` does one bounded step, and returns the seconds until the next.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from math import inf

from mainline_jobs.model import Timings
from mainline_jobs.schedules import Schedule
from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.store.workers import Depth
from mainline_jobs.worker.upkeep.heartbeat import Contact
from mainline_middleware import safe_logger

logger = safe_logger("mainline_jobs.worker")

PRUNE_BATCH = 1000
# Tidying, looking for renames and counting each take at most this share of the time.
_SHARE = 0.005

Queues = Callable[[], Sequence[str]]


@dataclass
class Rescuer:
    """Returns dead workers' jobs to their queues.

    A process takes others for dead only once it has been in touch with the database for `Timings.stale`
    itself. Otherwise every worker would rescue every other after an outage.
    """

    contact: Contact
    timings: Timings

    def run(self, connection: Connection) -> float:
        timings = self.timings
        in_touch = timedelta(seconds=self.contact.seconds_in_touch(connection))
        dead = workers.rescue(
            connection,
            self.contact.me,
            judging=in_touch > timings.stale,
            stale=timings.stale,
            silent=timings.silent,
            in_touch=in_touch,
        )
        for worker, jobs in dead.items():
            logger.log(
                logging.WARNING if jobs else logging.INFO, "Rescued the jobs of worker %s: %d.", worker, jobs
            )
        return timings.heartbeat.total_seconds()


@dataclass
class Pruner:
    """Removes finished jobs that are past their retention."""

    queues: Queues
    timings: Timings

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        if workers.prune(connection, self.queues(), self.timings.keep, PRUNE_BATCH):
            # Rest for as long as the batch took. That still outpaces any one worker.
            return time.monotonic() - began
        return min(self.timings.keep.total_seconds() / 2, random.uniform(4, 6))


class Tidier:
    """Does the upkeep of queues that have no worker, and routes the jobs of dramatiq-pg's producers."""

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        workers.tidy(connection)
        if catalog.route_strays(connection):
            return 0.0
        return max(random.uniform(4, 6), (time.monotonic() - began) / _SHARE)


class Renamer:
    """Moves jobs to their kind's new name. It also runs after each repair of the catalog."""

    def run(self, connection: Connection) -> float:
        began = time.monotonic()
        more = catalog.rename_some(connection)
        took = time.monotonic() - began
        if more:
            return max(took / 4, 0.02)
        # A job whose send was under way when the name changed waits for the next run.
        return max(5.0 if more is None else 1.0, took / _SHARE)


@dataclass
class Reconciler:
    """Repairs the catalog. It runs only when a heartbeat has found that something changed."""

    then: Callable[[], None] = lambda: None
    _rests_until: float = -inf

    def run(self, connection: Connection) -> float:
        if (began := time.monotonic()) < self._rests_until:
            return self._rests_until - began
        if specs := catalog.reconcile(connection):
            now, firsts = catalog.now(connection), []
            for spec in specs:
                try:
                    firsts.append((spec, Schedule(**spec).after(now)))
                except Exception as error:  # Such as a zone that only a newer deploy's machines have.
                    logger.warning("Left the schedule %s to a worker that can read it: %r", spec, error)
            catalog.reconcile(connection, firsts)
        self.then()
        # Use a tenth of the time at most, even while many groups are entering.
        self._rests_until = began + 10 * (time.monotonic() - began)
        return inf


@dataclass
class DepthReader:
    """Counts for the gauges ahead of time, so that a scrape never waits for the database."""

    queues: Queues
    latest: dict[str, Depth] = field(default_factory=dict)
    _due: dict[str, float] = field(default_factory=dict)

    def run(self, connection: Connection) -> float:
        began, queues = time.monotonic(), self.queues()
        due = [queue for queue in queues if self._due.get(queue, began) <= began]
        try:
            found = workers.depths(connection, due) if due else {}
        except Exception:
            self.latest = {}  # No reading is better than a stale one.
            raise
        self.latest = self.latest | found
        # Counting takes as long as the backlog is deep, so a deep queue is counted less often than the rest.
        sizes = {queue: sum(depth.jobs.values()) + 1 for queue, depth in found.items()}
        seconds_per_job = (time.monotonic() - began) / max(sum(sizes.values()), 1)
        for queue, size in sizes.items():
            self._due[queue] = began + min(size * seconds_per_job / _SHARE, 60.0)
        return max(len(queues) / 100, 2.0)
