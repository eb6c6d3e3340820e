"""A place for one worker: a metrics port, and the processes that fill it one after another."""

import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mainline_jobs.supervisor.child import Child
from mainline_jobs.supervisor.link import Instructions, Predecessor
from mainline_jobs.supervisor.log import log

# The least time between two starts, which doubles up to the second while they fail.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 8.0
_UNAVAILABLE = (
    b"HTTP/1.0 503 Service Unavailable\r\nContent-Type: text/plain; charset=utf-8\r\n\r\n"
    b"the worker does not answer, and its successor has not started\n"
)


class Slot:
    def __init__(self, number: int, command: Sequence[str]) -> None:
        self.number = number
        self._command = command
        self.children: list[Child] = []  # Oldest first.
        self.listener: socket.socket | None = None
        self.queue: str | None = None
        self.has_worked = False
        self.failure: int | None = None  # The exit code of the last child, if that one failed to boot.
        self._gone: deque[Predecessor] = deque(maxlen=8)
        self._wait = _SHORTEST_WAIT
        self._not_before = 0.0
        self._unanswered_after = float("inf")

    @property
    def living(self) -> list[Child]:
        return [child for child in self.children if child.alive]

    def tend(self, now: float) -> None:
        """Act on what the children have reported, and on those that have ended."""
        for child in list(self.children):
            report = child.report
            if child.link.sockets:
                self.listener = child.link.sockets.pop()
            if report.working and child.alive and not child.instructions.retire:
                self._unanswered_after = child.heard_at + report.patience
            if report.working and child is self.children[-1] and not child.told_to_stop:
                self.has_worked, self.queue, self._wait = True, report.queue, _SHORTEST_WAIT
            for other in self.living:
                if other.pid in report.condemned and other.silent(now):
                    other.kill("it does not answer, and has no job left within its time limit")
            child.enforce(now)
            if child.cleared:
                self._bury(child, now)

    def fill(self, now: float) -> None:
        """Start a process, unless one is booting or is fit to go on."""
        if now < self._not_before or not all(_needs_successor(child, now) for child in self.children):
            return
        if self.children and (newest := self.children[-1]).silent(now):
            log(
                "WARNING",
                f"Worker {newest.pid} has not answered for {now - newest.heard_at:.0f} s: a job may hold "
                "the GIL or the gevent hub. Starting its successor.",
            )
        self._not_before, self.failure = now + self._wait, None
        try:
            self.children.append(Child(self._command, self.number, self.queue, self.listener, now))
        except OSError as error:
            log("ERROR", f"Cannot start a worker: {error}")
            self.failure = 1

    def restart(self, grace: float, now: float) -> None:
        """For new code, which may have other queues."""
        for child in self.children:
            child.stop(grace, now)
        self.queue = self.failure = None
        self._not_before = now

    def instruct(self, now: float, *, hurry: bool) -> None:
        for at, child in enumerate(self.children):
            if not child.alive:
                continue
            older, younger = self.children[:at], self.children[at + 1 :]
            # An older one first stops claiming, so that its count of jobs is final. A quiet one cannot claim.
            way_is_clear = not any(one.alive and one.report.claiming and not one.quiet(now) for one in older)
            child.instructions = Instructions(
                start=child.instructions.start or (child.report.ready and way_is_clear),
                retire=child.instructions.retire or any(one.alive and one.report.ready for one in younger),
                stop=child.told_to_stop,
                hurry=hurry,
                forks=self.number == 0 and not any(one.report.forks for one in older),
                predecessors=[*self._gone, *(one.as_predecessor(now) for one in older if one.alive)],
            )
            child.link.tell(child.instructions)

    def unanswered(self, now: float) -> bool:
        """Whether requests to the port have waited for a worker for long enough."""
        return self.listener is not None and now > self._unanswered_after

    def refuse_request(self) -> None:
        assert self.listener is not None
        with suppress(OSError):
            self.listener.setblocking(False)
            with self.listener.accept()[0] as client:
                client.settimeout(0.05)
                client.recv(2**16)
                client.send(_UNAVAILABLE)

    def _bury(self, child: Child, now: float) -> None:
        """Only now may its jobs go back: until its programs have gone, they could run twice at once."""
        self.children.remove(child)
        if child.report.groups:
            self._gone.append(child.as_predecessor(now))
        if not child.report.working and not child.told_to_stop:
            self.failure = child.code or 1
            self._not_before = now + self._wait
            self._wait = min(self._wait * 2, _LONGEST_WAIT)
            if self.has_worked:
                log("ERROR", f"Worker {child.pid} failed to start, and exited with {child.code}.")


def _needs_successor(child: Child, now: float) -> bool:
    if child.told_to_stop:
        return True
    if not child.alive:
        return child.report.working  # One that failed to boot is judged once it is buried.
    return child.report.spent or child.instructions.retire or child.silent(now)
