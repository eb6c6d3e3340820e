"""Three worker commands, each started again when it ends, and the processes that they start in turn."""

import http.client
import itertools
import os
import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from tests.chaos import settings
from tests.chaos.ledger import command_of
from tests.support import COMMAND, Process, wait_until

SLOTS = ("threads-a", "threads-b", "gevent")
ROOT = Path(__file__).parents[2]


class WorkerCommand(Process):
    address = cached_property(Process.address.fget)  # It never changes, and the log grows long.

    def __init__(self, slot, name, deploy, url, folder, app):
        self.name, self.deploy = name, deploy
        self.ready = False
        self.ending = False
        env = {key: value for key, value in os.environ.items() if not key.startswith(("OTEL_", "MAINLINE_"))}
        # The application name lets the storm find this command's sessions.
        env |= {"DATABASE_URL": url, "CHAOS_FOLDER": str(folder), "CHAOS_DEPLOY": deploy, "PGAPPNAME": name}
        options = ["--app", app, "--metrics-port", "0", "--grace", str(settings.GRACE)]
        options += ["--gevent"] if slot == "gevent" else []
        super().__init__([*COMMAND, "worker", *options], ROOT, env, folder / f"{name}.log")


class Fleet:
    """Until `deploy` is set, each command is of either deploy, so they start and stop in every order."""

    def __init__(self, url, folder, ledger, random, app="tests.chaos.app"):
        self._url, self._folder, self._ledger, self._app = url, folder, ledger, app
        self._numbers = itertools.count(1)
        self._random = random
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=self._restart)]
        self._threads += [threading.Thread(target=self._probe, args=[slot]) for slot in SLOTS]
        self._commands = {}
        self._files = set()
        self._living = {}  # By name, each process and when it was last seen alive.
        self.deploy = None

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        for thread in self._threads:
            thread.join()
        for command in self._commands.values():
            command.kill()

    def working(self, slot):
        """The slot's command, once it has one that has booted and has not been told to end."""

        def find():
            command = self._commands.get(slot)
            return command and command.ready and not command.ending and command

        return wait_until(find, 120, f"a {slot} worker to boot; its log is in {self._folder}")

    def processes(self, command):
        """Its living workers by name, oldest first."""
        living = self._living.copy().items()
        return {name: process for name, (process, _) in living if command_of(name) == command.name}

    def _restart(self):
        while not self._closing.wait(0.05):
            self._follow_processes()
            for slot in SLOTS:
                if slot not in self._commands or not self._look_at(self._commands[slot]):
                    name = f"{slot}-{next(self._numbers)}"
                    deploy = self.deploy or self._random.choice(list(settings.DEPLOYS))
                    self._ledger.write("launched", command=name, deploy=deploy)
                    self._commands[slot] = WorkerCommand(
                        slot, name, deploy, self._url, self._folder, self._app
                    )

    def _look_at(self, command):
        status = command.popen.poll()
        command.ready = command.ready or "Working on" in command.log
        if status is not None:
            self._ledger.write("returned", command=command.name, status=status)
        return status is None

    def _follow_processes(self):
        """Each opens a ledger before it takes a job, and the file's name has its pid."""
        for file in sorted(set(os.listdir(self._folder)) - self._files):
            self._files.add(file)
            name = file.removesuffix(".ledger")
            if name != file and (pid := name.partition(".")[2]):
                try:
                    self._living[name] = (psutil.Process(int(pid)), 0.0)
                except psutil.NoSuchProcess:
                    self._ledger.write("exited", worker=name, seen_alive=0.0)
        for name, (process, seen_alive) in self._living.copy().items():
            now = time.time()
            if _alive(process):
                self._living[name] = (process, now)
            else:
                del self._living[name]
                self._ledger.write("exited", worker=name, seen_alive=seen_alive)

    def _probe(self, slot):
        while not self._closing.wait(1):
            if (command := self._commands.get(slot)) and command.ready and not command.ending:
                with suppress(OSError, http.client.HTTPException):  # No answer is no report.
                    status, text = command.get("/healthz")
                    if status != 200 and not command.ending:
                        self._ledger.write("unhealthy", command=command.name, text=text)


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
