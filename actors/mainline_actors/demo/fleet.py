"""A real worker process for each of a layout's queues."""

import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from mainline_actors.demo.layouts import Layout
from mainline_jobs import MainlineError
from mainline_jobs.store import Database

TIMEOUT = 180  # Seconds. Only a backstop: no step should come near it.


class DemoError(MainlineError):
    """The replay could not be finished."""


class Fleet:
    def __init__(self, layout: Layout, database: Database, folder: Path, env: Mapping[str, str]) -> None:
        self._layout, self._database, self._folder, self._env = layout, database, folder, env
        self._log = folder / "workers.log"
        self._workers: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            worker.wait()

    def start(self) -> None:
        """Return once every worker is claiming."""
        command = [sys.executable, "-m", "mainline_jobs", "worker", "--app", "mainline_actors", "--grace=1"]
        with self._log.open("ab") as log:
            for queue in self._layout.registry.queues:
                self._workers.append(
                    subprocess.Popen(
                        [*command, queue], cwd=self._folder, env=self._env, stdout=log, stderr=log
                    )
                )
        self.wait_until(lambda: len(self._addresses()) == len(self._workers), "the workers to boot")

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            exited = any(worker.poll() is not None for worker in self._workers)
            if exited or time.monotonic() > deadline:
                cause = "A worker exited" if exited else f"{TIMEOUT} s passed"
                log = self._log.read_text(errors="replace")[-4000:]
                raise DemoError(f"{cause} while waiting for {what}. The workers' log ends:\n{log}")
            time.sleep(0.05)

    def metrics(self, queue: str) -> tuple[str, list[str]]:
        """The address of a queue's /metrics, and the lines on it now."""
        url = f"http://{self._addresses()[queue]}/metrics"
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(url, timeout=TIMEOUT) as page:
            return url, page.read().decode().splitlines()

    def _addresses(self) -> dict[str, str]:
        serving = "SELECT queue_name, metrics_address FROM dramatiq.worker WHERE metrics_address IS NOT NULL"
        return dict(self._database.query(serving))
