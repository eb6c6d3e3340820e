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
    """What a job started before an interrupt. Its clean-up's programs go into another of these."""

    def __init__(self) -> None:
        # A psutil Process knows when its pid has been reused, so no stranger is ever signalled.
        self._known: dict[int, Process] = {}
        self._prune_at = 64
        self.mark = {_MARK: uuid.uuid4().hex}
        self.condemned = False
        self.were_running = False  # When they were condemned.
        self.kill_at = inf

    def add(self, pid: int) -> None:
        with suppress(psutil.Error, OSError):
            self._known[pid] = Process(pid)
        # It was being started as the interrupt came. Killed before the job has been sent that, it would let
        # the job carry on, and even succeed.
        if self.kill_at < inf:
            self.send(signal.SIGKILL)
        elif len(self._known) > self._prune_at:
            self._known = {pid: known for pid, known in self._known.copy().items() if known.is_running()}
            self._prune_at = 2 * len(self._known) + 64

    def condemn(self) -> None:
        """Note the whole tree now: an interrupted `subprocess.run` kills a shell and orphans its children."""
        self.condemned = True
        self.were_running = bool(self._find())

    def terminate(self) -> None:
        if self.kill_at == inf:
            self.kill_at = time.perf_counter() + _TIME_TO_EXIT
            self.send(signal.SIGTERM)

    def end(self) -> None:
        """Return once they have gone, so that the job's next attempt does not run beside them."""
        self.condemned = True
        self.terminate()
        while self._find() and time.perf_counter() < self.kill_at:
            time.sleep(0.02)
        self.send(signal.SIGKILL)

    def send(self, number: signal.Signals) -> None:
        for process in self._find():
            with suppress(psutil.Error, OSError):
                process.send_signal(number)

    def _find(self) -> list[Process]:
        """Those still running in the worker's session, with their descendants, parents first."""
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
