"""Three worker processes, each started again when it ends, as a supervisor would."""

import itertools
import os
import threading
import time
from pathlib import Path

from tests.chaos import settings
from tests.support import COMMAND, Process, wait_until

SLOTS = ("threads-a", "threads-b", "gevent")
ROOT = Path(__file__).parents[2]


class Worker(Process):
    def __init__(self, slot, name, url, folder):
        self.name = name
        self.ready = False
        self.ending = False
        self.seen_alive = time.time()
        env = {key: value for key, value in os.environ.items() if not key.startswith(("OTEL_", "MAINLINE_"))}
        # The application name lets the storm find this worker's sessions.
        env |= {"DATABASE_URL": url, "CHAOS_FOLDER": str(folder), "PGAPPNAME": name}
        options = ["--app", "tests.chaos.app", "--metrics-port", "0", "--grace", str(settings.GRACE)]
        options += ["--gevent"] if slot == "gevent" else []
        super().__init__([*COMMAND, "worker", *options], ROOT, env, folder / f"{name}.log")


class Fleet:
    def __init__(self, url, folder, ledger):
        self._url, self._folder, self._ledger = url, folder, ledger
        self._numbers = itertools.count(1)
        self._closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise)
        self._workers = {}
        self.names = {}  # By pid.

    def __enter__(self):
        self._supervisor.start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._supervisor.join()
        for worker in self._workers.values():
            worker.kill()

    def working(self, slot):
        """The slot's worker, once it has one that has booted and has not been told to end."""

        def find():
            worker = self._workers.get(slot)
            return worker and worker.ready and not worker.ending and worker

        return wait_until(find, 120, f"a {slot} worker to boot; its log is in {self._folder}")

    def _supervise(self):
        while not self._closing.wait(0.05):
            for slot in SLOTS:
                if slot not in self._workers or not self._look_at(self._workers[slot]):
                    worker = Worker(slot, f"{slot}-{next(self._numbers)}", self._url, self._folder)
                    self._workers[slot] = worker

    def _look_at(self, worker):
        now = time.time()
        status = worker.popen.poll()
        self.names.update(dict.fromkeys(worker.pids, worker.name))
        if not worker.ready and "Working on" in worker.log:
            self._ledger.write("booted", worker=worker.name)
            worker.ready = True
        if status is None:
            worker.seen_alive = now
        else:
            self._ledger.write("exited", worker=worker.name, status=status, at=worker.seen_alive)
        return status is None
