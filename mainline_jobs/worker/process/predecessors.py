"""What a worker does for the processes that it replaces, which may be unable to speak for themselves."""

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


class Holdings(NamedTuple):
    """What a silent process holds, as the database has it: its last report may lack the latest jobs."""

    jobs: dict[str, int]  # By queue.
    deadline: float  # When the last of them is stuck, by `time.monotonic`.


class Predecessors:
    def __init__(self, app: App) -> None:
        self._app = app
        self._known: list[Predecessor] = []
        self._holdings: dict[int, Holdings] = {}
        self._recorded: set[str] = set()
        self._thread: threading.Thread | None = None
        self._news = threading.Event()
        self.condemned: Sequence[int] = ()

    def update(self, known: list[Predecessor]) -> None:
        if known != self._known:
            self._known = known
            self._news.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="predecessors", daemon=True)
                self._thread.start()

    @property
    def counted(self) -> bool:
        return all(one.pid in self._holdings for one in self._known if one.silent)

    def busy(self, queue: str) -> int:
        """How much of the queue's budget they still use."""
        holdings = self._holdings
        return sum(
            (holdings[one.pid].jobs if one.silent and one.pid in holdings else one.busy).get(queue, 0)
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
            self._news.clear()
            try:
                wait = self._step()
                outage.end()
            except Exception as error:
                wait = outage.note(error)
            self._news.wait(wait)

    def _step(self) -> float | None:
        """Returns the seconds until the next, or None if only news calls for one."""
        known, database = self._known, self._app.database
        for one in known:
            if one.gone and not self._recorded.issuperset(groups := list(one.groups.values())):
                database.borrow(lambda connection: succession.record_end(connection, groups, one.crashed))  # noqa: B023
                self._recorded.update(groups)
        silent = [one for one in known if one.silent]
        self._holdings = {
            one.pid: database.borrow(lambda connection: self._vouch(connection, one))  # noqa: B023
            for one in silent
        }
        self.condemned = [pid for pid, held in self._holdings.items() if held.deadline <= time.monotonic()]
        return self._app.timings.heartbeat.total_seconds() if silent else None

    def _vouch(self, connection: Connection, silent: Predecessor) -> Holdings:
        """A job may hold the GIL for all of its time limit. It must not be rescued and run twice for that."""
        succession.vouch(connection, list(silent.groups.values()))
        if (known := self._holdings.get(silent.pid)) and time.monotonic() < known.deadline:
            return known
        jobs = succession.held_by(connection, silent.groups)
        stuck = self._app.timings.stuck.total_seconds()
        left = max((self._time_limit(job) + stuck - job.age for job in jobs), default=0.0)
        counts = {queue: sum(job.queue == queue for job in jobs) for queue in silent.groups}
        return Holdings(counts, time.monotonic() + left)

    def _time_limit(self, job: succession.HeldJob) -> float:
        kind = self._app.kinds.get(job.kind)
        limit = (kind and kind.actor.options.get("time_limit")) or self._app.chain.time_limit
        with suppress(Exception):  # A message that cannot be read never started.
            limit = float(encoding.decode(job.message)["options"].get("time_limit") or limit)
        return float(limit) / 1000
