"""Starting and ending processes by session.

Each worker leads a session, so the programs that its jobs start can be found and ended. A program escapes by
starting a session of its own. Outside Linux, a process group of its own is enough.
"""

import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from mainline_jobs.supervisor.launch import ignore_app_signals

# What a child leaves behind has this long between SIGTERM and SIGKILL.
TIME_TO_TERMINATE = 0.8


def spawn(
    command: Sequence[str], env: Mapping[str, str], *, keep: Iterable[int] = (), output: int = 1
) -> int:
    """Start a session's leader, with the descriptors in `keep`."""
    # Not posix_spawn, which cannot start a session in conda's builds of Python.
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.set_wakeup_fd(-1)
            ignore_app_signals()
            os.setsid()
            for descriptor in keep:
                os.set_inheritable(descriptor, True)
            if output != 1:
                os.dup2(output, 1)
            os.execve(command[0], [*command], os.environ | dict(env))
        except OSError as error:
            os.write(writing, str(error.errno).encode())
        finally:
            os._exit(127)
    os.close(writing)
    with open(reading, "rb") as report:  # The exec closes the other end.
        failure = report.read()
    if failure:
        os.waitpid(pid, 0)
        raise OSError(int(failure), os.strerror(int(failure)), command[0])
    return pid


def signal_session(session: int, number: int) -> bool:
    """Signal every process in the session, and return whether it had any. The number 0 only asks."""
    if not os.path.exists("/proc/self/stat"):
        return send_signal(-session, number)  # With no list of processes, only the leader's group is known.
    found = False
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session and not _is_zombie(pid):
                found |= send_signal(pid, number)
    return found


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[:1] == [b"Z"]


class SessionReaper:
    """A fork that sleeps until the supervisor has gone, however it went, and then ends the sessions.

    The workers cannot be left to do so: they may be wedged, and their programs would outlive them.
    """

    def __init__(self) -> None:
        reading, self._writing = os.pipe()
        self._sessions: list[int] = []
        self.pid = os.fork()
        if not self.pid:
            try:
                _reap_when_orphaned(reading)
            finally:
                os._exit(0)
        os.close(reading)

    def watch(self, sessions: list[int]) -> None:
        if sessions != self._sessions:
            self._sessions = sessions
            with suppress(OSError):
                os.write(self._writing, " ".join(map(str, sessions)).encode() + b"\n")

    def dismiss(self) -> None:
        os.close(self._writing)


def _reap_when_orphaned(reading: int) -> None:
    os.setsid()  # Otherwise a signal to the supervisor's group would end both processes.
    signal.set_wakeup_fd(-1)
    os.dup2(reading, 0)
    os.closerange(1, min(os.sysconf("SC_OPEN_MAX"), 2**16))
    sessions: list[int] = []
    with open(0, "rb") as lines:
        for line in lines:
            sessions = [int(word) for word in line.split()]
    for leader in sessions:
        send_signal(leader, signal.SIGKILL)
    sessions = [session for session in sessions if signal_session(session, signal.SIGTERM)]
    kill_at = time.monotonic() + TIME_TO_TERMINATE
    while sessions:
        time.sleep(0.05)
        number = signal.SIGKILL if time.monotonic() > kill_at else 0
        sessions = [session for session in sessions if signal_session(session, number)]
