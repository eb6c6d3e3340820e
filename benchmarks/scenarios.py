"""Mainline Jobs alone, under the loads that a no-op race does not show. Times come from its job history."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from benchmarks.catalog import schedules, wide
from benchmarks.compare import Figures
from benchmarks.harness import ROOT, Servers, percentile, rss_mib
from benchmarks.reading import reading
from benchmarks.sending import terms
from benchmarks.supervisor import processes, supervised
from benchmarks.upgrade import upgrade
from mainline_jobs.broker import Control
from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import Database, claims, control, migrate, workers
from mainline_jobs.worker.planner import Planner

MILLION = 1_000_000
# As much of a kind as a planner reads.
NAP = SimpleNamespace(name="nap", priority=0, rates=[], actor=SimpleNamespace(queue_name="bench"))


class Run:
    """A database, with processes of the scenario app on it."""

    def __init__(self, url: str, stack: ExitStack) -> None:
        self.database = stack.enter_context(Database(url))
        self._stack = stack
        self._env = os.environ | {"DATABASE_URL": url, "MAINLINE_APP": "benchmarks.app"}
        migrate(self.database)

    def start(self, *arguments: str, budget: int = 10) -> subprocess.Popen[bytes]:
        env = self._env | {"BUDGET": str(budget)}
        child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, stderr=subprocess.DEVNULL)
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        return child

    def python(self, code: str) -> subprocess.Popen[bytes]:
        return self.start("-c", f"from benchmarks.app import *\n{code}")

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
        control.set_paused(self.database, "queue", "bench", True)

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


def busy(servers: Servers) -> Figures:
    """How much of the budget jobs of 50 ms keep busy, leaving out the first and last second."""
    figures = {}
    for name, budget, options in (("10 threads", 10, ()), ("500 greenlets", 500, ("--gevent",))):
        with run_on(servers) as run:
            run.fill(count := budget * 20 * 8, "nap")
            run.worker("bench", *options, budget=budget)
            while run.draining():
                pass
            rate = run.rate(count // 8, count * 6 // 8)
            figures[f"50 ms jobs, {name}: % of the ideal rate"] = rate * 0.05 / budget * 100
            running = run.value("SELECT avg(date_part('epoch', mtime - started_at)) FROM dramatiq.queue")
            figures[f"50 ms jobs, {name}: % of the budget busy"] = rate * running / budget * 100
    return figures


def million(servers: Servers) -> Figures:
    with run_on(servers) as run:
        small = run.fill(10_000)
    with run_on(servers) as run:
        large = run.fill(MILLION)
        worker = run.worker("bench")
        memory = []
        while run.draining():
            memory.append(rss_mib(worker.pid))
        first, last = run.rate(0, MILLION // 10), run.rate(MILLION * 9 // 10)
        return {
            "bulk send of 10,000: peak RSS MiB": small,
            "bulk send of 1,000,000: peak RSS MiB": large,
            "drain of 1,000,000: jobs/s": run.rate(),
            "drain of 1,000,000: first tenth, jobs/s": first,
            "drain of 1,000,000: last tenth, jobs/s": last,
            "drain of 1,000,000: RSS MiB after a tenth": memory[len(memory) // 10],
            "drain of 1,000,000: RSS MiB at the end": memory[-1],
        }


def backlog(servers: Servers) -> Figures:
    """A round trip that finishes ten jobs and claims ten, and a busy worker's memory, by the jobs waiting."""
    figures = {}
    for count in (10_000, MILLION):
        with run_on(servers) as run:
            run.fill(count, "nap")
            with run.database.connect() as connection:
                me = workers.Identity("bench")
                epoch = workers.enter(connection, me, epoch=0, budget=10, routes={})
                times, done = [], []
                planner = Planner(Queue("bench", 10), {"nap": NAP})
                for _ in range(300):
                    began = time.perf_counter()
                    request = planner.request(claims.Request(me.id, epoch, "bench", 10), (), 10, began)
                    rows, report = claims.trip(connection, request, done)
                    planner.learn(request, rows, report, time.perf_counter())
                    times.append(time.perf_counter() - began)
                    done = [Outcome(row.id, report["claim"], "done", began, began) for row in rows]
                workers.leave(connection, me)
            worker = run.worker("bench")
            time.sleep(5)
            figures[f"{count:,} waiting: a claim, ms"] = statistics.median(times) * 1000
            figures[f"{count:,} waiting: worker RSS MiB"] = rss_mib(worker.pid)
    return figures


def fleet(servers: Servers) -> Figures:
    figures = {}
    for count in (1, 2, 4):
        with run_on(servers) as run:
            run.fill(120_000)
            run.pause()
            for _ in range(count):
                run.worker("bench")
            run.release_to(count)
            while run.draining():
                pass
            figures[f"workers: {count}, jobs/s"] = run.rate()
    return figures


def neighbour(servers: Servers) -> Figures:
    """A short job's wait in its own queue, while another queue drains flat out."""
    figures = {}
    for name, groups in (("separate workers", [["bench"], ["cron"]]), ("one worker", [["bench", "cron"]])):
        with run_on(servers) as run:
            run.fill(250_000)
            run.pause()
            for queues in groups:
                run.worker(*queues)
            run.release_to(2)
            run.python("for n in range(10_000): tick.send(n); time.sleep(0.03)")
            while run.draining():
                pass
            waits = run.waits_ms(
                "kind = 'tick' AND sent_at < (SELECT max(mtime) FROM dramatiq.queue WHERE kind = 'noop')"
            )
            figures[f"cron's wait, {name}: p50 ms"] = percentile(waits, 0.5)
            figures[f"cron's wait, {name}: p95 ms"] = percentile(waits, 0.95)
    return figures


def transaction(servers: Servers) -> Figures:
    """A transaction stays open for five minutes, so nothing is vacuumed, under 2,000 jobs a second."""
    with run_on(servers) as run, run.database.connect() as held:
        held.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        worker = run.worker("bench")
        run.python(
            "began = time.monotonic()\n"
            "for step in range(30_000):\n"
            "    time.sleep(max(began + step / 100 - time.monotonic(), 0))\n"
            "    broker.enqueue_many([noop.message(n) for n in range(20)])"
        ).wait()
        while run.draining():
            pass
        figures = {}
        for name, condition in (
            ("first", "sent_at < (SELECT min(sent_at) + '30 s'"),
            ("last", "sent_at > (SELECT max(sent_at) - interval '30 s'"),
        ):
            waits = run.waits_ms(f"{condition} FROM dramatiq.queue)")
            figures[f"open transaction, {name} 30 s: wait p50 ms"] = percentile(waits, 0.5)
            figures[f"open transaction, {name} 30 s: wait p99 ms"] = percentile(waits, 0.99)
        run.pause()
        run.fill(100_000)
        assert worker.poll() is None
        run.release_to(1)
        while run.draining():
            pass
        return figures | {"open transaction, after five minutes: jobs/s": run.rate(600_000)}


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        busy,
        million,
        backlog,
        fleet,
        neighbour,
        supervised,
        processes,
        transaction,
        terms,
        reading,
        upgrade,
        wide,
        schedules,
    )
}
