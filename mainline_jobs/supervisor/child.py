"""One worker process, as its supervisor sees it."""

import json
import os
import signal
import socket
from collections.abc import Sequence
from math import inf

from mainline_jobs.supervisor import sessions
from mainline_jobs.supervisor.launch import ASSIGNMENT, Assignment
from mainline_jobs.supervisor.link import TIME_TO_EXIT, Instructions, Link, Predecessor, WorkerStatus
from mainline_jobs.supervisor.log import log

# The metrics server reads this, in mainline_middleware.
_LISTENER = "MAINLINE_METRICS_SOCKET"
# A worker that is running Python reports at least twice in this time.
_QUIET = 2.0


class Child:
    """Starts one worker and keeps its state. Times are on the supervisor's own clock."""

    def __init__(
        self, command: Sequence[str], slot: int, queue: str | None, listener: socket.socket | None, now: float
    ) -> None:
        ours, theirs = socket.socketpair()
        self.link = Link(ours, WorkerStatus())
        self.instructions = Instructions()
        env = {ASSIGNMENT: json.dumps(Assignment(os.getpid(), theirs.fileno(), slot, queue))}
        keep = [theirs.fileno()]
        if listener is not None:
            env[_LISTENER] = f"{listener.fileno()} {os.getpid()}"
            keep.append(listener.fileno())
        with theirs:
            self.pid = sessions.spawn(command, env, keep=keep)
        self.born = self.heard_at = now
        self.boot_took: float | None = None
        self.hung = False  # It was killed for not finishing its boot.
        self.suspended = False  # Whether SIGSTOP has stopped it.
        self.code: int | None = None  # Its exit code, as a shell would report it.
        self.cleared = False  # It has ended, and so has everything in its session.
        self._grace_ends = inf
        self._kill_at = inf
        self._killed = False

    @property
    def report(self) -> WorkerStatus:
        return self.link.heard

    @property
    def alive(self) -> bool:
        return self.code is None

    @property
    def told_to_stop(self) -> bool:
        return self._grace_ends < inf

    def quiet(self, now: float) -> bool:
        """Whether it has missed its last reports. This comes before `silent`."""
        return now - self.heard_at > _QUIET

    def silent(self, now: float) -> bool:
        """Whether something has held its GIL or its gevent hub for long enough to call for a successor."""
        return self.alive and self.report.working and now - self.heard_at > self.report.patience

    def booting(self, now: float) -> bool:
        """Whether it is still booting. One that is ready and only waits for the order to start is not."""
        if not self.alive or self.told_to_stop or self._killed or self.report.working:
            return False
        return not self.report.ready or self.quiet(now)

    @property
    def withdrawn(self) -> bool:
        """Whether it has stopped claiming with no successor in sight, as it does past --max-memory."""
        return self.report.wants_successor and not self.report.claiming and not self.instructions.retire

    def hear(self, now: float) -> None:
        """Read the worker's latest status."""
        if self.link.listen():
            self.heard_at = now
        if self.alive and self.report.exit_in is not None:
            self._kill_at = min(self._kill_at, now + self.report.exit_in)

    def stop(self, grace: float, now: float) -> None:
        if self.alive and not self.told_to_stop:
            sessions.send_signal(self.pid, signal.SIGTERM)
        self._grace_ends = min(self._grace_ends, now + grace)

    def kill(self, reason: str) -> None:
        if not self._killed:
            self._killed = True
            sessions.send_signal(self.pid, signal.SIGKILL)
            then = "Its jobs go back to their queues." if self.report.working else "It had no jobs."
            log("ERROR", f"Killed worker {self.pid}: {reason}. {then}")

    def ended(self, status: int, now: float) -> None:
        """Record the worker's exit, and send SIGTERM to the programs that it left running."""
        self.hear(now)
        self.link.end.close()
        self.link.closed = True
        code = os.waitstatus_to_exitcode(status)
        self.code = code if code >= 0 else 128 - code
        if self.report.ready and not self._killed and (code or self.report.exit_in is None):
            how = f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
            log("ERROR", f"Worker {self.pid} {how}.")
        self._kill_at = now + sessions.TIME_TO_TERMINATE
        self.cleared = not sessions.signal_session(self.pid, signal.SIGTERM)

    def enforce(self, now: float) -> None:
        """Kill it, or what it has left behind, if the time for that has come."""
        if not self.alive:
            if not self.cleared:
                late = now > self._kill_at
                self.cleared = not sessions.signal_session(self.pid, signal.SIGKILL if late else 0)
                # A process in an uninterruptible wait dies only when that ends, which may be never.
                self.cleared |= now > self._kill_at + 0.2
        elif now > self._grace_ends and self.quiet(now):
            self.kill("the grace is over, and it does not answer")
        elif now > min(self._kill_at, self._grace_ends + TIME_TO_EXIT):
            self.kill("it has not exited in time")
        elif self.suspended and self.silent(now):
            self.kill("it has been suspended")

    def as_predecessor(self, now: float) -> Predecessor:
        report = self.report
        if self.alive:
            return Predecessor(
                self.pid, report.groups, report.busy, report.stuck, report.frozen, self.silent(now)
            )
        crashed = not self.told_to_stop and (self.code != 0 or report.exit_in is None)
        return Predecessor(self.pid, report.groups, {}, {}, 0, silent=False, gone=True, crashed=crashed)
