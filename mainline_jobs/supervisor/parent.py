"""The supervisor's loop, which handles signals, workers' reports and exits, and changed files."""

import os
import select
import signal
import time
from contextlib import suppress

from mainline_jobs.supervisor import sessions
from mainline_jobs.supervisor.child import Child
from mainline_jobs.supervisor.launch import APP_SIGNALS, SupervisorSettings
from mainline_jobs.supervisor.log import log
from mainline_jobs.supervisor.slot import Slot

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# How long one turn of the loop waits while every slot has one working process, and otherwise.
_STEADY_WAIT, _CHANGING_WAIT = 1.0, 0.05


class Supervisor:
    def __init__(self, settings: SupervisorSettings) -> None:
        self._settings = settings
        self._slots = [Slot(0, settings.command)]
        self._wanted = 1  # The first worker says how many slots the app needs.
        self._code: int | None = None  # Set once the supervisor is stopping.
        self._interrupted = False
        self._hurry = False  # The grace is over.
        self._now = 0.0
        self._watcher: int | None = None
        self._changes: int | None = None
        # Under --reload, wait for the watcher so that no change is missed.
        self._may_start = settings.watcher is None
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in (*_STOPS, *APP_SIGNALS, signal.SIGCHLD, signal.SIGTSTP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, lambda number, frame: None)
        self._reaper = sessions.SessionReaper()

    def run(self) -> int:
        """Returns the command's exit code."""
        if self._settings.watcher:
            self._changes, output = os.pipe()
            self._watcher = sessions.spawn(self._settings.watcher, {}, output=output)
            os.close(output)
        while self._code is None or self._children:
            self._update_slots()
            self._reaper.watch([*(child.pid for child in self._children), *filter(None, [self._watcher])])
            self._wait()
            self._reap()
        self._reaper.watch([*filter(None, [self._watcher])])
        self._reaper.dismiss()
        with suppress(ChildProcessError):
            os.waitpid(self._reaper.pid, 0)
        return self._code

    @property
    def _children(self) -> list[Child]:
        return [child for slot in self._slots for child in slot.children]

    def _update_slots(self) -> None:
        """Start, stop and instruct the workers of every slot."""
        now = self._now
        for child in self._slots[0].living:
            if child.report.ready and not child.told_to_stop and not self._slots[0].queue:
                self._wanted = child.report.slots
        self._slots += [Slot(n, self._settings.command) for n in range(len(self._slots), self._wanted)]
        for slot in self._slots:
            slot.update(now)
            if slot.failure is not None and not slot.has_worked and not self._watcher:
                self._stop(slot.failure)
            # Under --reload, code that does not boot is tried again only when it changes.
            waits_for_a_change = self._watcher and slot.failure is not None
            if (
                self._code is None
                and self._may_start
                and slot.number < self._wanted
                and not waits_for_a_change
            ):
                slot.fill(now)
            slot.instruct(now, hurry=self._hurry)

    def _wait(self) -> None:
        """Wait for a signal, a report, a changed file or an unanswered request, and handle it."""
        poll = select.poll()
        links = {child.link.end.fileno(): child for child in self._children if not child.link.closed}
        ports = {
            slot.listener.fileno(): slot
            for slot in self._slots
            if slot.listener and slot.unanswered(self._now)
        }
        for descriptor in (self._signals, *links, *ports, *filter(None, [self._changes])):
            poll.register(descriptor, select.POLLIN)
        steady = self._code is None and all(
            len(slot.children) == 1 and slot.children[0].alive and slot.children[0].report.working
            for slot in self._slots[: self._wanted]
        )
        timeout, began = _STEADY_WAIT if steady else _CHANGING_WAIT, time.monotonic()
        ready = poll.poll(timeout * 1000)
        # This clock stands still while the supervisor itself is frozen, as its children probably were too.
        self._now += min(time.monotonic() - began, timeout + _STEADY_WAIT)
        for descriptor, _ in ready:
            if descriptor in links:
                links[descriptor].hear(self._now)
            elif descriptor in ports:
                ports[descriptor].refuse_request()
            elif descriptor == self._signals:
                for number in os.read(descriptor, 256):
                    self._obey(number)
            else:
                self._reload(os.read(descriptor, 2**16))

    def _obey(self, number: int) -> None:
        living = [child.pid for child in self._children if child.alive]
        if number in _STOPS:
            # A second SIGTERM does not end the grace, since platforms often signal both the process and its
            # group.
            self._hurry |= number == signal.SIGQUIT or (number == signal.SIGINT and self._interrupted)
            self._interrupted |= number == signal.SIGINT
            self._stop(0)
        elif number in APP_SIGNALS:
            for pid in living:
                sessions.send_signal(pid, number)
        elif number == signal.SIGTSTP:  # The terminal's Ctrl-Z does not reach other sessions.
            for pid in living:
                sessions.signal_session(pid, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            for pid in living:
                sessions.signal_session(pid, signal.SIGCONT)

    def _stop(self, code: int) -> None:
        self._code = code if self._code is None else self._code
        for child in self._children:
            child.stop(0 if self._hurry else self._settings.grace, self._now)

    def _reload(self, lines: bytes) -> None:
        if not lines:
            log("ERROR", "The file watcher has ended, so --reload cannot go on.")
            self._changes = None
            self._stop(1)
            return
        self._may_start = True
        if (changed := lines.strip()) and self._code is None:
            log("INFO", f"Reloading: {os.fsdecode(changed.splitlines()[0])} has changed.")
            self._wanted = 1
            for slot in self._slots:
                slot.restart(self._settings.grace, self._now)

    def _reap(self) -> None:
        """Collect every child that has exited. As a container's first process, it inherits orphans too."""
        children = {child.pid: child for child in self._children if child.alive}
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = found
                ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
                if pid in children and ended:
                    children[pid].ended(status, self._now)
                elif pid in children:
                    children[pid].suspended = os.WIFSTOPPED(status)
                elif pid == self._reaper.pid and ended:
                    self._reaper.dismiss()
                    self._reaper = sessions.SessionReaper()
