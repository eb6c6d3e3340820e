"""What a worker does for the processes that it replaces.

The supervisor has no database connection. So the successor sends heartbeats for a silent predecessor, decides
when all of its jobs are past their time limits, and records its exit.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from mainline_jobs import encoding
from mainline_jobs.store import Connection, succession
from mainline_jobs.supervisor.link import Predecessor
from mainline_jobs.worker.app import App
from mainline_jobs.worker.outage import Outage


class SilentJobs(NamedTuple):
    """A silent process's jobs. They are read from the database, since its last report may be out of date."""

    jobs: dict[str, int]  # By queue.
    deadline: float  # When the last of them will count as stuck, by `time.monotonic`.


class Predecessors:
    def __init__(self, app: App) -> None:
        self._app = app
        self._known: list[Predecessor] = []
        self._silent_jobs: dict[int, SilentJobs] = {}
        self._recorded: set[str] = set()
        self._thread: threading.Thread | None = None
        self._changed = threading.Event()
        self.to_kill: Sequence[int] = ()

    def update(self, known: list[Predecessor]) -> None:
        if known != self._known:
            self._known = known
            self._changed.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="predecessors", daemon=True)
                self._thread.start()

    @property
    def counted(self) -> bool:
        """Whether the jobs of every silent predecessor have been counted."""
        return all(one.pid in self._silent_jobs for one in self._known if one.silent)

    def busy(self, queue: str) -> int:
        """How much of the queue's budget they still use."""
        silent_jobs = self._silent_jobs
        return sum(
            (silent_jobs[one.pid].jobs if one.silent and one.pid in silent_jobs else one.busy).get(queue, 0)
            for one in self._known
        )

    def stuck(self, queue: str) -> int:
        return sum(one.stuck.get(queue, 0) for one in self._known)

    def problem(self) -> str | None:
        for one in self._known:
            if one.silent or one.frozen:
                return f"worker {one.pid}, which this one replaces, holds jobs that are not making progress"
        return None

    def _run(self) -> None:
        outage = Outage("Cannot speak for the worker that this one replaces")
        while True:
            self._changed.clear()
            try:
                wait = self._step()
                outage.end()
            except Exception as error:
                wait = outage.note(error)
            self._changed.wait(wait)

    def _step(self) -> float | None:
        """Do what is due. Returns the seconds until the next step, or None to wait for an update."""
        known, database = self._known, self._app.database
        for one in known:
            if one.gone and not self._recorded.issuperset(groups := list(one.groups.values())):
                database.borrow(lambda connection: succession.record_end(connection, groups, one.crashed))  # noqa: B023
                self._recorded.update(groups)
        silent = [one for one in known if one.silent]
        self._silent_jobs = {
            one.pid: database.borrow(lambda connection: self._beat_for(connection, one))  # noqa: B023
            for one in silent
        }
        self.to_kill = [pid for pid, held in self._silent_jobs.items() if held.deadline <= time.monotonic()]
        return self._app.timings.heartbeat.total_seconds() if silent else None

    def _beat_for(self, connection: Connection, silent: Predecessor) -> SilentJobs:
        """Send a silent process's heartbeat, and return its jobs.

        A job may hold the GIL for all of its time limit, and must not be rescued and run twice for that.
        """
        succession.beat_for(connection, list(silent.groups.values()))
        if (known := self._silent_jobs.get(silent.pid)) and time.monotonic() < known.deadline:
            return known
        jobs = succession.claimed_by(connection, silent.groups)
        stuck = self._app.timings.stuck.total_seconds()
        left = max((self._time_limit(job) + stuck - job.age for job in jobs), default=0.0)
        counts = {queue: sum(job.queue == queue for job in jobs) for queue in silent.groups}
        return SilentJobs(counts, time.monotonic() + left)

    def _time_limit(self, job: succession.ClaimedJob) -> float:
        kind = self._app.kinds.get(job.kind)
        limit = (kind and kind.actor.options.get("time_limit")) or self._app.chain.time_limit
        with suppress(Exception):  # A message that cannot be read never started.
            limit = float(encoding.decode(job.message)["options"].get("time_limit") or limit)
        return float(limit) / 1000
