"""The programs that one job has started, and how they are ended with it."""

import os
import signal
import time
import uuid
from contextlib import suppress
from math import inf

import psutil
from psutil import Process

# A program inherits this variable, which identifies it even after its parent has gone.
_MARK = "MAINLINE_STARTED_BY"
# Between SIGTERM and SIGKILL. It is shorter than the time that a stopping worker gives its jobs to unwind.
_TIME_TO_EXIT = 1.0


class Programs:
    """The programs that a job started before one interrupt, with their descendants.

    An interrupt closes the set. Programs that the job's clean-up starts afterwards go into a new one, so that
    they are not ended with these.
    """

    def __init__(self) -> None:
        # A psutil Process detects that its pid has been reused, so we never signal an unrelated process.
        self._known: dict[int, Process] = {}
        self._prune_at = 64
        self.mark = {_MARK: uuid.uuid4().hex}
        self.closed = False
        self.were_running = False  # Whether any of them was running when the set was closed.
        self.kill_at = inf

    def add(self, pid: int) -> None:
        with suppress(psutil.Error, OSError):
            self._known[pid] = Process(pid)
        # If the set has already been signalled, this program was starting as the interrupt came. We must not
        # kill it any earlier: the job would not have its interrupt yet, and might go on and succeed.
        if self.kill_at < inf:
            self.send(signal.SIGKILL)
        elif len(self._known) > self._prune_at:
            self._known = {pid: known for pid, known in self._known.copy().items() if known.is_running()}
            self._prune_at = 2 * len(self._known) + 64

    def close(self) -> None:
        """Close the set, and record every descendant now.

        An interrupted `subprocess.run` kills its shell, after which the shell's children cannot be traced to
        it.
        """
        self.closed = True
        self.were_running = bool(self._find())

    def terminate(self) -> None:
        if self.kill_at == inf:
            self.kill_at = time.perf_counter() + _TIME_TO_EXIT
            self.send(signal.SIGTERM)

    def end(self) -> None:
        """End the programs and wait for them to go, so that the next attempt does not run beside them."""
        self.closed = True
        self.terminate()
        while self._find() and time.perf_counter() < self.kill_at:
            time.sleep(0.02)
        self.send(signal.SIGKILL)

    def send(self, number: signal.Signals) -> None:
        for process in self._find():
            with suppress(psutil.Error, OSError):
                process.send_signal(number)

    def _find(self) -> list[Process]:
        """Return the live programs in the worker's session, with their descendants, parents first."""
        session, found = os.getsid(0), []
        children: dict[int, list[Process]] = {}
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if pid == os.getpid() or os.getsid(pid) != session:
                    continue
                process = Process(pid)
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                children.setdefault(process.ppid(), []).append(process)
                if self._known.get(pid) == process or process.environ().get(_MARK) == self.mark[_MARK]:
                    found.append(process)
        for process in found:  # The list grows as it is walked.
            found += children.pop(process.pid, [])
        self._known.update((process.pid, process) for process in found)
        return list(dict.fromkeys(found))
