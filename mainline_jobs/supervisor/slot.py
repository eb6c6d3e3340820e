"""A slot: one metrics port, and the worker processes that serve it one after another.

The slot decides when a successor starts and when its predecessor stops claiming. The predecessor works on
until the successor has booted, and the port never closes. A successor that fails or hangs as it boots is
tried again. It leaves room in each budget for the predecessor's healthy jobs, and its counters start from
zero.
"""

import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mainline_jobs.supervisor.child import Child
from mainline_jobs.supervisor.link import Instructions, Predecessor
from mainline_jobs.supervisor.log import log

# The seconds between two starts. The wait doubles, up to the longest, while workers fail to boot.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 8.0
# The seconds after which a slot's first boot is logged as slow, and after which it is taken to hang.
_SLOW_BOOT, _FIRST_BOOT_LIMIT = 30.0, 600.0
# A later boot may take this many times as long as the last one, or as `Timings.unhealthy` if that is longer.
_BOOT_MARGIN = 3
_LONGEST_BOOT = 3600.0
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
        self._boot_limit = _FIRST_BOOT_LIMIT
        self._last_warning = ""

    @property
    def living(self) -> list[Child]:
        return [child for child in self.children if child.alive]

    def update(self, now: float) -> None:
        """Act on what the children have reported, and on those that have ended."""
        for child in list(self.children):
            report = child.report
            if child.link.sockets:
                self.listener = child.link.sockets.pop()
            if report.working and child.alive and not child.instructions.retire:
                self._unanswered_after = child.heard_at + report.patience
            if report.working and child is self.children[-1] and not child.told_to_stop:
                self.has_worked, self.queue, self._wait = True, report.queue, _SHORTEST_WAIT
            if report.working and child.boot_took is None:
                child.boot_took = now - child.born
                self._boot_limit = _BOOT_MARGIN * max(child.boot_took, report.patience)
            if child.booting(now):
                self._watch_boot(child, now)
            for other in self.living:
                if other.pid in report.to_kill and other.silent(now):
                    other.kill("it does not answer, and has no job left within its time limit")
            child.enforce(now)
            if child.cleared:
                self._forget(child, now)

    def fill(self, now: float) -> None:
        """Start a worker, unless the slot has one that is booting or healthy."""
        if now < self._not_before or not all(_needs_successor(child, now) for child in self.children):
            return
        living = self.living
        # A third process would use the memory that the limit is there to save.
        if len(living) > 1 and living[-1].withdrawn and not living[-1].silent(now):
            self._warn_once(
                f"Worker {living[-1].pid} has stopped claiming, and worker {living[-2].pid} is still "
                "finishing its jobs. A successor starts when one of them has exited."
            )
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
        """Stop the workers for a reload. The new code may have other queues."""
        for child in self.children:
            child.stop(grace, now)
        self.queue = self.failure = None
        self._not_before = now

    def instruct(self, now: float, *, hurry: bool) -> None:
        for at, child in enumerate(self.children):
            if not child.alive:
                continue
            older, younger = self.children[:at], self.children[at + 1 :]
            # A successor starts only once the older workers have stopped claiming, so that their counts of
            # jobs are final. A quiet worker cannot claim.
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
        """Answer one request to the metrics port with 503."""
        assert self.listener is not None
        with suppress(OSError):
            self.listener.setblocking(False)
            with self.listener.accept()[0] as client:
                client.settimeout(0.05)
                client.recv(2**16)
                client.send(_UNAVAILABLE)

    def _watch_boot(self, child: Child, now: float) -> None:
        if (took := now - child.born) > self._boot_limit:
            child.hung = True
            child.kill(f"it has not booted in {took:.0f} s, and may be hanging as it imports the app")
            # Double the limit, so that new code which is merely slow boots in the end.
            self._boot_limit = min(2 * self._boot_limit, _LONGEST_BOOT)
        elif took > _SLOW_BOOT:
            self._warn_once(f"Worker {child.pid} is still booting after {_SLOW_BOOT:.0f} s.")

    def _warn_once(self, text: str) -> None:
        if text != self._last_warning:
            self._last_warning = text
            log("WARNING", text)

    def _forget(self, child: Child, now: float) -> None:
        """Drop a worker whose programs have all ended, and tell its successor to rescue its jobs.

        Any sooner, a job could start again while a program from its last run was still going.
        """
        self.children.remove(child)
        if child.report.groups:
            self._gone.append(child.as_predecessor(now))
        if not (child.report.working or child.told_to_stop or child.hung):
            self.failure = child.code or 1
            self._not_before = now + self._wait
            self._wait = min(self._wait * 2, _LONGEST_WAIT)
            if self.has_worked:
                log("ERROR", f"Worker {child.pid} failed to start, and exited with {child.code}.")


def _needs_successor(child: Child, now: float) -> bool:
    if child.told_to_stop:
        return True
    if not child.alive:
        return child.report.working  # `_forget` deals with one that failed to boot.
    return child.report.wants_successor or child.instructions.retire or child.silent(now)
