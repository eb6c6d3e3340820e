"""Running a set of duties on the pool's connections, one step at a time, each when it is due."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import perf_counter

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.connection_pool import Connect, ConnectionPool
from mainline_jobs.worker.outage import Outage

# A duty does one bounded step, and returns the seconds until its next.
Duty = Callable[[Connection], float]

# A duty's statements get this many seconds at most, beyond a heartbeat's.
_MOST_EXTRA_TIME = 60.0


@dataclass
class _Record:
    failures: Outage
    rests_until: float = 0.0
    took: float = 0.0


class DutyRunner:
    """A pool task that runs its duties one at a time. `failure_message` is logged when one fails."""

    is_upkeep = True
    failing = False  # Always False: a duty that fails waits by itself, and must not delay the others.

    def __init__(self, pool: ConnectionPool, failure_message: str) -> None:
        self._pool = pool
        self._failure_message = failure_message
        self._outage = Outage(failure_message)
        self._lock = threading.Lock()
        self._records: dict[Duty, _Record] = {}
        self._due: dict[Duty, float] = {}
        self.cut_off = False  # Its last step found no connection, or lost it.
        self.deadline = inf  # The current step ends by this time, even in an outage.

    def add(self, duty: Duty) -> None:
        """Register a duty. It does not run until it is scheduled."""
        with self._lock:
            self._records.setdefault(duty, _Record(Outage(self._failure_message)))

    def remove(self, duty: Duty) -> None:
        with self._lock:
            self._records.pop(duty, None)
            self._due.pop(duty, None)

    def schedule(self, duty: Duty, within: float = 0.0) -> None:
        self._set_due(duty, perf_counter() + max(within, 0.0))
        self._pool.schedule(self, self._due.get(duty, inf))

    def run(self, connect: Connect) -> float:
        self.deadline = perf_counter() + workers.HEARTBEAT_TIMEOUT + _MOST_EXTRA_TIME
        try:
            self._run_next(connect())
            self.cut_off, pause = False, 0.0
            self._outage.end()
        except Exception as error:
            self.cut_off, pause = True, self._outage.note(error)
        self.deadline = inf
        with self._lock:
            return max(min(self._due.values(), default=inf), perf_counter() + pause)

    def after_runs(self) -> None:
        pass

    def _set_due(self, duty: Duty, at: float) -> None:
        with self._lock:
            if (record := self._records.get(duty)) and at < inf:
                self._due[duty] = max(min(self._due.get(duty, inf), at), record.rests_until)

    def _run_next(self, connection: Connection) -> None:
        began = perf_counter()
        with self._lock:
            duty = min(self._due, key=self._due.__getitem__, default=None)
            if duty is None or self._due[duty] > began:
                return
            del self._due[duty]  # Before it runs, so that a call which comes meanwhile is kept.
            record = self._records[duty]
        # Allow little more time than the duty last needed, since a silent connection holds up the other
        # duties until the timeout.
        connection.patience = workers.HEARTBEAT_TIMEOUT + min(2 * record.took, _MOST_EXTRA_TIME)
        wait = 0.0
        try:
            wait = duty(connection)
            record.failures.end()
        except Exception as error:
            if isinstance(error, DatabaseUnavailable):
                # A duty that keeps timing out must leave the others time enough.
                record.rests_until = perf_counter() + min(3 * (perf_counter() - began), _MOST_EXTRA_TIME) + 1
            if not connection.reusable:
                raise
            wait = record.failures.note(error)
        finally:
            connection.patience, record.took = None, perf_counter() - began
            self._set_due(duty, perf_counter() + wait)
