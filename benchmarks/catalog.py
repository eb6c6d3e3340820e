"""What a worker pays for many queues, kinds and stored schedules."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from dramatiq import Actor

from benchmarks.compare import Figures
from benchmarks.harness import ROOT, Servers, cpu_seconds, percentile
from benchmarks.wide_actors import declare
from mainline_jobs import Broker, Registry
from mainline_jobs.store import Database, migrate
from mainline_jobs.worker.connection_pool import IDLE_SECONDS

STORED, DUE = 100_000, 10_000
IDLE = 8.0  # Seconds: ten heartbeats.
SESSIONS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'wide worker'
"""


@contextmanager
def booted(
    database: Database, url: str, queues: int = 1, kinds: int = 1, budget: int = 10, beside: int = 0
) -> Iterator[float]:
    """Run a worker, and give the seconds from the command's start until all of its groups have entered."""
    env = {"DATABASE_URL": url, "MAINLINE_APP": "benchmarks.wide_app", "PGAPPNAME": "wide worker"}
    sizes = {"QUEUES": queues, "KINDS": kinds, "BUDGET": budget}
    env = os.environ | env | {name: str(size) for name, size in sizes.items()}
    command, began = [sys.executable, "-m", "mainline_jobs", "worker"], time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.DEVNULL) as worker:
        try:
            while database.query("SELECT count(*) FROM dramatiq.worker") != [(queues + beside,)]:
                assert worker.poll() is None
                time.sleep(0.05)
            yield time.monotonic() - began
        finally:
            worker.terminate()


@contextmanager
def migrated(servers: Servers) -> Iterator[tuple[Database, str]]:
    with servers.scratch() as target, Database(target.dsn) as database:
        migrate(database)
        yield database, target.dsn


def idle_cost(database: Database) -> float:
    """Milliseconds of CPU a second, in the worker and in its sessions."""
    time.sleep(IDLE_SECONDS + 3)  # Until the connections that its boot opened have closed.
    [(worker,)] = database.query("SELECT min(pid) FROM dramatiq.worker")
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    began = time.monotonic()
    for sample in range(int(IDLE) + 1):
        time.sleep(max(began + sample - time.monotonic(), 0))
        for (pid,) in [(worker,), *database.query(SESSIONS)]:
            with suppress(psutil.Error, OSError):  # A session may open and close meanwhile.
                last[pid] = cpu_seconds(pid)
                first.setdefault(pid, 0.0 if sample else last[pid])
    return 1000 * (sum(last.values()) - sum(first.values())) / IDLE


def idle(servers: Servers, queues: int, kinds: int, budget: int) -> Figures:
    name = f"{queues} queues of {budget}, {kinds:,} kinds"
    with migrated(servers) as (database, url), booted(database, url, queues, kinds, budget) as took:
        cost = idle_cost(database)
        [(pid,)] = database.query("SELECT DISTINCT pid FROM dramatiq.worker")
        return {
            f"{name}: boot s": took,
            f"{name}: idle CPU ms/s": cost,
            f"{name}: idle connections": len(database.query(SESSIONS)),
            f"{name}: idle threads": len(os.listdir(f"/proc/{pid}/task")),
        }


def wide(servers: Servers) -> Figures:
    return idle(servers, 1, 2000, 10) | idle(servers, 30, 30, 70) | idle(servers, 500, 500, 4)


@contextmanager
def sender(url: str, queues: int) -> Iterator[tuple[Broker, list[Actor[[float], None]]]]:
    """A broker and the app's actors, one for each queue."""
    broker = Broker(url, registry=Registry())
    try:
        yield broker, declare(broker, queues, queues, budget=1)
    finally:
        broker.close()


def busy_queues(servers: Servers, queues: int = 30, budget: int = 4, seconds: float = 6.0) -> Figures:
    """Every thread of every queue runs 50 ms jobs."""
    with migrated(servers) as (database, url), sender(url, queues) as (broker, actors):
        for one in actors:
            broker.enqueue_many(one.message(0.05) for _ in range(int(budget * seconds / 0.05)))
        most = 0
        with booted(database, url, queues, queues, budget):
            while database.query(
                "SELECT 1 FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL LIMIT 1"
            ):
                most = max(most, len(database.query(SESSIONS)))
                time.sleep(0.1)
        [(rate,)] = database.query(
            "SELECT count(*) / date_part('epoch', max(mtime) - min(started_at)) FROM dramatiq.queue"
        )
    name = f"{queues} queues of {budget} with 50 ms jobs"
    return {f"{name}: most connections": most, f"{name}: % of the ideal rate": rate * 5 / (queues * budget)}


def stuck_neighbour(servers: Servers, jobs: int = 150) -> Figures:
    """One queue's trips wait for a lock throughout, and another gets a job every 50 ms."""
    with (
        migrated(servers) as (database, url),
        sender(url, 2) as (_, (stuck, free)),
        booted(database, url, 2, 2),
        database.connect() as holder,
    ):
        time.sleep(1)
        holder.query("BEGIN; SELECT FROM dramatiq.worker WHERE queue_name = 'queue_0' FOR UPDATE")
        stuck.send(0)
        for _job in range(jobs):
            free.send(0)
            time.sleep(0.05)
        rows = database.query(
            """
            SELECT date_part('epoch', coalesce(started_at, now()) - sent_at) * 1000 FROM dramatiq.job
            WHERE queue = 'queue_1'
            """
        )
        assert database.query("SELECT state FROM dramatiq.job WHERE queue = 'queue_0'") == [("ready",)]
    waits, name = [wait for (wait,) in rows], "beside a queue that is stuck on a lock"
    return {f"{name}: wait p95 ms": percentile(waits, 0.95), f"{name}: longest wait ms": max(waits)}


def connections(servers: Servers) -> Figures:
    return busy_queues(servers) | stuck_neighbour(servers)


def store_schedules(database: Database, url: str) -> None:
    """One is set as an app would, and the rest are copies of its row."""
    broker = Broker(url, registry=Registry())
    [digest] = declare(broker, 1, 1, budget=10)
    broker.schedules.set("first", digest.message(0), cron="0 8 1 1 *", timezone="Asia/Tokyo")
    broker.close()
    database.query(
        """
        INSERT INTO dramatiq.stored_schedule (name, kind, message, spec, overlap, next_tick)
        SELECT md5(n::text), kind, replace(message, '"args":[0]', '"args":[-' || n || ']'),
            spec, overlap, next_tick
        FROM dramatiq.stored_schedule, generate_series(1, %s) AS n;
        ANALYZE
        """,
        [STORED - 1],
    )


def schedules(servers: Servers) -> Figures:
    with migrated(servers) as (database, url), booted(database, url):
        figures = {"no stored schedules: idle CPU ms/s": idle_cost(database)}
        store_schedules(database, url)
        figures[f"{STORED:,} stored schedules: idle CPU ms/s"] = idle_cost(database)
        with booted(database, url, beside=1):
            return figures | burst(database)


def burst(database: Database) -> Figures:
    """Many schedules come due at one moment, and the workers that tick them also run their jobs."""
    database.query(
        """
        UPDATE dramatiq.stored_schedule SET next_tick = now() + interval '2 s'
        WHERE name IN (SELECT name FROM dramatiq.stored_schedule ORDER BY name LIMIT %s)
        """,
        [DUE],
    )
    watch = """
        SELECT date_part('epoch', now() - min(heartbeat_at)), EXISTS (
            SELECT FROM dramatiq.stored_schedule
            WHERE queue_name IS NULL AND kind = 'kind_0' AND due_at < now() + interval '1 minute'
        )
        FROM dramatiq.worker
    """
    longest, left = 0.0, True
    while left:
        time.sleep(0.05)
        [(quiet, left)] = database.query(watch)
        longest = max(longest, quiet)
    [(jobs, distinct, took)] = database.query(
        """
        SELECT count(*), count(DISTINCT message ->> 'args'), date_part('epoch', max(sent_at - scheduled_at))
        FROM dramatiq.job
        """
    )
    name = f"{DUE:,} due at once, two workers"
    return {
        f"{name}: jobs": jobs,
        f"{name}: schedules that ticked": distinct,
        f"{name}: last tick sent after s": took,
        f"{name}: longest gap between heartbeats s": longest,
    }
