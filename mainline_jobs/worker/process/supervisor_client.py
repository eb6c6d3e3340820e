"""The thread that reports to the supervisor and carries out its instructions.

It never logs and calls none of the app's code, so it goes on when a leaked lock has frozen all else.

The supervisor can therefore take its silence to mean that a job holds the GIL or the gevent hub.
"""

import os
import select
import signal
import socket
import threading
import time
from math import inf

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.supervisor.link import TIME_TO_EXIT, Instructions, Link, Predecessor, WorkerStatus
from mainline_jobs.worker.process.predecessors import Predecessors
from mainline_jobs.worker.process.worker import Worker
from mainline_middleware import add_health_check
from mainline_middleware.telemetry.server import accept_requests, metrics_socket

# The seconds between checks: when idle, when running jobs, and while starting or under --max-memory.
_IDLE_PACE, _BUSY_PACE, _QUICK_PACE = 0.7, 0.25, 0.05
# A main thread gets at least this many seconds to answer a signal.
_WEDGED = 2.0


class SupervisorClient:
    """The worker's end of the link to its supervisor.

    `signals` is the list of stop signals that the process has received. `report` has the fields of its status
    that never change.
    """

    def __init__(
        self,
        worker: Worker,
        descriptor: int,
        report: WorkerStatus,
        signals: list[int],
        *,
        grace: float,
        max_memory: int | None,
    ) -> None:
        self._worker = worker
        self._link = Link(socket.socket(fileno=descriptor), Instructions())
        self._patience = worker.app.timings.unhealthy.total_seconds()
        self._report = report._replace(
            patience=self._patience, groups={group.queue: group.identity.id for group in worker.groups}
        )
        self._signals = signals
        self._grace = grace
        self._max_memory = max_memory
        self._predecessors = Predecessors(worker.app)
        self._replaced_by = inf
        self._exit_in: float | None = None
        self._signalled_at = inf
        self.may_start = threading.Event()
        self.changed = threading.Event()  # Set when the main thread may have something to do.
        self.working = False
        self.stopping = False  # The main thread has answered a signal.
        self.forks = False
        self.reason: str | None = None  # Why this process has asked for a successor.
        self.done = False  # It is draining, and has nothing left to wait for.

    @property
    def instructions(self) -> Instructions:
        return self._link.heard

    def start(self) -> None:
        """Call this once the worker has booted."""
        if excess := self._excess_memory():
            raise ConfigurationError(f"this worker {excess} before it has run a job. Raise the limit.")
        self._link.pass_over(metrics_socket())
        add_health_check(self._predecessors.problem)
        add_health_check(self._problem)
        threading.Thread(target=self._run, name="supervisor-client", daemon=True).start()

    def announce_exit(self, within: float) -> None:
        """Have the supervisor kill this process, unless it has exited by then."""
        self._exit_in = within
        self._link.tell(self._report._replace(wants_successor=True, exit_in=self._exit_in))

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._link.end, select.POLLIN)
        ping_every = min(_IDLE_PACE, self._patience / 5)
        pinged, known = 0.0, None
        while not self._link.closed:
            self._obey()
            if self.working:
                self._review()
            if known != (known := (self.instructions, self.reason, self.done, len(self._signals))):
                self.changed.set()
            now = time.monotonic()
            ping = now - pinged >= ping_every
            pinged = now if ping else pinged
            self._link.tell(report := self._describe(), ping=ping)
            pace = _BUSY_PACE if report.busy or report.wants_successor or not report.claiming else _IDLE_PACE
            poll.poll(1000 * min(_QUICK_PACE if self._max_memory or not self.working else pace, ping_every))
            self._link.listen()
        os._exit(1)  # The supervisor has gone.

    def _obey(self) -> None:
        instructions, worker = self.instructions, self._worker
        if instructions.stop and not self._signals:
            self._signals.append(signal.SIGTERM)
        self._predecessors.update([Predecessor(*fields) for fields in instructions.predecessors])
        for group in worker.groups:
            group.leave_to_predecessors(self._predecessors.busy(group.queue))
            group.stuck_before = self._predecessors.stuck(group.queue)
        if instructions.start and self._predecessors.counted:
            self.may_start.set()
        accept_requests(self.may_start.is_set() and not instructions.retire)
        if self.working and self._signals:
            worker.drain()
        elif self.working and instructions.retire:
            worker.drain(for_successor=True)

    def _review(self) -> None:
        worker = self._worker
        trouble = worker.review()
        if self._signals:
            self._signalled_at = min(self._signalled_at, time.monotonic())
            # A main thread that has not even begun to stop is wedged, and more time will not help it.
            wedged = not self.stopping and time.monotonic() - self._signalled_at > max(self._grace, _WEDGED)
            self._exit_in = 0.0 if wedged else self._grace + TIME_TO_EXIT
            return
        # Check memory only once a job has run. Otherwise a limit close to the app's size would restart the
        # worker over and over.
        if not worker.draining and worker.has_worked and (excess := self._excess_memory()):
            trouble = f"This worker {excess}"
            worker.drain(for_successor=True)
            self._replaced_by = time.monotonic() + self._patience
        self.reason = self.reason or trouble
        if worker.draining and not self.done and worker.settled():
            self.done = True
            closed = all(group.closed for group in worker.groups)
            # Only a clean exit runs the app's exit handlers, which get as long as at a stop.
            self._exit_in = TIME_TO_EXIT + (self._grace if closed else 0)

    def _describe(self) -> WorkerStatus:
        groups = self._worker.groups
        self._report = self._report._replace(
            ready=True,
            working=self.may_start.is_set(),
            claiming=self.may_start.is_set() and not self._worker.draining,
            wants_successor=bool(self.reason or self._signals),
            exit_in=self._exit_in,
            busy={group.queue: len(group.health.active) for group in groups if group.health.active},
            stuck={group.queue: len(group.health.stuck) for group in groups if group.health.stuck},
            frozen=sum(len(group.health.frozen) for group in groups),
            forks=self.forks,
            to_kill=self._predecessors.to_kill,
        )
        return self._report

    def _excess_memory(self) -> str | None:
        if self._max_memory and (used := _resident_megabytes()) > self._max_memory:
            return f"uses {used:,.0f} MB, which is past --max-memory {self._max_memory}"
        return None

    def _problem(self) -> str | None:
        if time.monotonic() > self._replaced_by:
            return "this worker is past --max-memory, and its successor has not started"
        return None


def _resident_megabytes() -> float:
    import psutil  # Only a worker with a limit pays for it.

    return psutil.Process().memory_info().rss / 2**20
