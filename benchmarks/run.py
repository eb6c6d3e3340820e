"""A scratch database with real processes of a benchmark's app on it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.harness import ROOT, Servers, rss_mib
from mainline_jobs.control import Control
from mainline_jobs.store import Database, control, migrate


class Run:
    """A database, with processes of the scenario app on it."""

    def __init__(self, url: str, stack: ExitStack) -> None:
        self.database = stack.enter_context(Database(url))
        self._stack = stack
        self.env = os.environ | {"DATABASE_URL": url, "MAINLINE_APP": "benchmarks.app"}
        migrate(self.database)

    def start(self, *arguments: str, budget: int = 10) -> subprocess.Popen[bytes]:
        env = self.env | {"BUDGET": str(budget)}
        child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, stderr=subprocess.DEVNULL)
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        return child

    def python(self, code: str) -> subprocess.Popen[bytes]:
        return self.start("-c", f"from {self.env['MAINLINE_APP']} import *\n{code}")

    def worker(self, *arguments: str, budget: int = 10) -> subprocess.Popen[bytes]:
        return self.start("-m", "mainline_jobs", "worker", *arguments, budget=budget)

    def fill(self, count: int, kind: str = "noop") -> float:
        """Send from a generator, and return the sender's peak memory."""
        # It stops itself to be measured: the ru_maxrss of an ended child includes its parent's peak.
        sender = self.python(
            f"broker.enqueue_many({kind}.message(n) for n in range({count}))\n"
            f"os.kill(os.getpid(), {signal.SIGSTOP:d})"
        )
        assert os.WIFSTOPPED(os.waitpid(sender.pid, os.WUNTRACED)[1])
        peak = rss_mib(sender.pid, "VmHWM")
        sender.kill()
        sender.wait()
        self.database.query("ANALYZE; CHECKPOINT", timeout=300)
        return peak

    def release_to(self, count: int) -> None:
        """Resume the paused queue once this many groups have booted."""
        while self.value("SELECT count(*) FROM dramatiq.worker") < count:
            time.sleep(0.1)
        time.sleep(0.5)
        Control(self.database).resume("bench")

    def pause(self) -> None:
        control.pause(self.database, "queue", "bench", None)

    def draining(self) -> bool:
        time.sleep(1)
        return control.has_unfinished(self.database, "bench")

    def value(self, sql: str, *parameters: object) -> float:
        return float(self.database.query(sql, parameters, timeout=300)[0][0])

    def rate(self, first: int = 0, count: int | None = None) -> float:
        """Jobs a second, over `count` jobs in the order that they finished."""
        return self.value(
            """
            SELECT count(*) / date_part('epoch', max(mtime) - min(mtime))
            FROM (
                SELECT mtime FROM dramatiq.queue WHERE state = 'done' ORDER BY mtime OFFSET %s LIMIT %s
            ) AS part
            """,
            first,
            count,
        )

    def waits_ms(self, condition: str) -> list[float]:
        sql = f"SELECT date_part('epoch', started_at - sent_at) * 1000 FROM dramatiq.job WHERE {condition}"
        return [wait for (wait,) in self.database.query(sql + " AND state = 'done'", timeout=300)]


@contextmanager
def run_on(servers: Servers) -> Iterator[Run]:
    with servers.scratch() as target, ExitStack() as stack:
        yield Run(target.dsn, stack)
