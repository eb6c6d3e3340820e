"""What the supervisor and a worker tell each other. Each sends its whole state whenever that changes."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

# After its grace, a worker has this long to interrupt its jobs, store their outcomes and exit.
TIME_TO_EXIT = 3.5


class WorkerStatus(NamedTuple):
    """What a worker reports to its supervisor."""

    ready: bool = False  # It has booted, and waits for the order to start.
    working: bool = False  # It has started. This stays true while it drains.
    claiming: bool = False
    wants_successor: bool = False  # It is stopping, or needs to be replaced.
    exit_in: float | None = None  # It is ending, and is to be killed if that takes more seconds than this.
    queue: str | None = None  # Its one queue, under --processes.
    slots: int = 1  # How many processes the app needs.
    patience: float = 10.0  # After this many seconds of silence it gets a successor.
    groups: Mapping[str, str] = {}  # Each queue's id in the database.
    busy: Mapping[str, int] = {}  # Each queue's jobs that are making progress.
    stuck: Mapping[str, int] = {}  # Each queue's jobs that are stuck.
    frozen: int = 0  # How many jobs are held up outside their own code.
    forks: bool = False  # Whether it runs the middleware's forks.
    # The pids of silent predecessors that have no job left within its time limit.
    to_kill: Sequence[int] = ()


class Predecessor(NamedTuple):
    """An older process of the same slot, as its successor hears of it."""

    pid: int
    groups: Mapping[str, str]
    busy: Mapping[str, int]
    stuck: Mapping[str, int]
    frozen: int
    silent: bool
    gone: bool = False
    crashed: bool = False


class Instructions(NamedTuple):
    """What the supervisor tells a worker."""

    start: bool = False
    retire: bool = False  # Its successor has booted: it gives up the port, and finishes its jobs.
    stop: bool = False  # The same as SIGTERM, which is sent too. This works even if its main thread hangs.
    hurry: bool = False  # The grace is over.
    forks: bool = False  # It may start the middleware's forks.
    predecessors: Sequence[Sequence[Any]] = ()  # The fields of each Predecessor.


Heard = TypeVar("Heard", WorkerStatus, Instructions)


class Link(Generic[Heard]):
    """One end of a socket pair. Nothing here waits, so a wedged peer cannot hold up the other."""

    def __init__(self, end: socket.socket, initial: Heard) -> None:
        end.setblocking(False)
        end.set_inheritable(False)
        self.end = end
        self.heard: Heard = initial
        self.closed = False
        self.sockets: list[socket.socket] = []  # Those that the peer has passed over.
        self._told: WorkerStatus | Instructions | None = None
        self._incoming = self._outgoing = b""

    def tell(self, state: WorkerStatus | Instructions, *, ping: bool = False) -> None:
        """Send the state if it has changed. Otherwise `ping` sends an empty line, as a sign of life."""
        if not self._outgoing:
            if state != self._told:
                self._told, self._outgoing = state, json.dumps(state).encode() + b"\n"
            elif ping:
                self._outgoing = b"\n"
        if self._outgoing:
            with suppress(OSError):
                self._outgoing = self._outgoing[self.end.send(self._outgoing) :]

    def pass_over(self, listener: socket.socket) -> None:
        """Send the metrics socket to the supervisor, for successors to inherit. Call it before `tell`."""
        socket.send_fds(self.end, [b"\n"], [listener.fileno()])

    def listen(self) -> bool:
        """Take in whatever has arrived, and return whether anything had."""
        heard = False
        while not self.closed:
            try:
                data, descriptors, _, _ = socket.recv_fds(self.end, 2**16, 1)
            except BlockingIOError:
                break
            except ConnectionError:
                data, descriptors = b"", []
            self.closed, heard = not data, heard or bool(data)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self.sockets.append(socket.socket(fileno=descriptor))
            *lines, self._incoming = (self._incoming + data).split(b"\n")
            for line in filter(None, lines):
                self.heard = type(self.heard)(*json.loads(line))
        return heard
