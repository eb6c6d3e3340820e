"""What the supervisor costs in memory, and what a second process gains for jobs that compute."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.compare import Figures
from benchmarks.harness import Servers, pss_mib
from mainline_jobs.store import Database
from tests import released

# It runs on the first release too, which had no supervisor.
APP = """
import dramatiq
from mainline_jobs import Broker, actor, registry

broker = Broker()
dramatiq.set_broker(broker)
registry.add_queue("bench", budget=2)
registry.add_kind("compute", queue="bench")

@actor
def compute():
    sum(n * n for n in range(500_000))
"""
JOBS = 100


class Site:
    """The app in a folder and a database of its own."""

    def __init__(self, folder: Path, url: str, release: dict[str, str]) -> None:
        (folder / "app.py").write_text(APP)
        self._folder = folder
        self._env = os.environ | release | {"DATABASE_URL": url, "MAINLINE_APP": "app"}
        self.database = Database(url)
        self.python("-m", "mainline_jobs", "migrate")

    def python(self, *arguments: str) -> None:
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=self._folder, env=self._env, check=True, stdout=subprocess.DEVNULL)

    def wait_for(self, condition: str) -> None:
        while not self.database.query(f"SELECT {condition}")[0][0]:
            time.sleep(0.5)

    @contextmanager
    def worker(self, *options: str, groups: int = 1) -> Iterator[int]:
        command = [sys.executable, "-m", "mainline_jobs", "worker", *options]
        with subprocess.Popen(command, cwd=self._folder, env=self._env, stderr=subprocess.DEVNULL) as worker:
            try:
                self.wait_for(f"count(*) = {groups} FROM dramatiq.worker")
                yield worker.pid
            finally:
                worker.terminate()


@contextmanager
def site(servers: Servers, *, first_release: bool = False) -> Iterator[Site]:
    with servers.scratch() as target, tempfile.TemporaryDirectory() as folder:
        made = Site(
            Path(folder), target.dsn, released.unpack(Path(folder), released.FIRST) if first_release else {}
        )
        compileall.compile_dir(folder, quiet=1)
        with made.database:
            yield made


def supervised(servers: Servers) -> Figures:
    """An idle worker's proportional memory, with all of its processes, beside the first release's."""
    memory = []
    for first_release in (True, False):
        with site(servers, first_release=first_release) as one, one.worker() as pid:
            time.sleep(1.5)
            memory.append(pss_mib(pid))
    before, now = memory
    return {
        "idle worker, first release: PSS MiB": before,
        "idle worker and its supervisor: PSS MiB": now,
        "idle worker: PSS MiB added": now - before,
    }


def processes(servers: Servers) -> Figures:
    rates = []
    for count in (1, 2):
        with site(servers) as one, one.worker("--processes", str(count), groups=count):
            one.python(
                "-c", f"from app import *; broker.enqueue_many(compute.message() for _ in range({JOBS}))"
            )
            one.wait_for("bool_and(state = 'done') FROM dramatiq.job")
            [(seconds,)] = one.database.query(
                "SELECT date_part('epoch', max(changed_at) - min(started_at)) FROM dramatiq.job"
            )
            rates.append(JOBS / seconds)
    return {
        "CPU-bound jobs, --processes 1: jobs/s": rates[0],
        "CPU-bound jobs, --processes 2: jobs/s": rates[1],
        "CPU-bound jobs: speed-up": rates[1] / rates[0],
    }
