"""What a worker pays for many queues, kinds and stored schedules."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.compare import Figures
from benchmarks.harness import ROOT, Servers, cpu_seconds
from mainline_jobs import Broker, Registry, actor
from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database, migrate

STORED, DUE = 100_000, 10_000
IDLE = 8.0  # Seconds: ten heartbeats.


@contextmanager
def booted(database: Database, url: str, queues: int = 1, kinds: int = 1, beside: int = 0) -> Iterator[float]:
    """Run a worker, and give the seconds from its first group's entry until all have both connections."""
    env = {"DATABASE_URL": url, "MAINLINE_APP": "benchmarks.wide_app", "QUEUES": queues, "KINDS": kinds}
    command = [sys.executable, "-m", "mainline_jobs", "worker"]
    env = os.environ | {name: str(value) for name, value in env.items()}
    up = """
        SELECT date_part('epoch', now() - min(started_at)) FROM dramatiq.worker
        HAVING count(*) FILTER (WHERE cardinality(sessions) = 2) = %s
    """
    with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.DEVNULL) as worker:
        try:
            while not (took := database.query(up, [queues + beside])):
                assert worker.poll() is None
                time.sleep(0.1)
            yield took[0][0]
        finally:
            worker.terminate()


def idle_cost(database: Database) -> float:
    """Milliseconds of CPU a second, in the worker and in its sessions."""
    time.sleep(2)
    # The sessions of 20 groups stand for all of them, since reading a thousand is slow.
    pids = database.query(
        """
        SELECT pid, 1::float8 FROM dramatiq.worker
        UNION
        SELECT unnest(sessions), greatest((SELECT count(*) FROM dramatiq.worker) / 20.0, 1)
        FROM (SELECT sessions FROM dramatiq.worker ORDER BY id LIMIT 20) AS sample
        """
    )
    before = [(pid, weight, cpu_seconds(pid), time.monotonic()) for pid, weight in pids]
    time.sleep(IDLE)
    return 1000 * sum(
        weight * (cpu_seconds(pid) - used) / (time.monotonic() - then) for pid, weight, used, then in before
    )


def wide(_: Servers) -> Figures:
    figures = {}
    with temporary_postgres() as server:
        server.stop()
        server.max_connections = 1100
        server.start()
        with Database(server.url) as database:
            migrate(database)
            for count, kinds in ((1, 2000), (125, 125), (500, 500)):
                name = f"{count} queues, {kinds:,} kinds"
                with booted(database, server.url, count, kinds) as took:
                    figures[f"{name}: boot s"] = took
                    figures[f"{name}: idle CPU ms/s"] = idle_cost(database)
    return figures


def store_schedules(database: Database, url: str) -> None:
    """One is set as an app would, and the rest are copies of its row."""
    broker = Broker(url, registry=Registry())
    broker.registry.add_queue("queue_0", budget=10)
    broker.registry.add_kind("kind_0", queue="queue_0")
    digest = actor(lambda n: None, actor_name="kind_0", broker=broker)
    broker.schedules.set("first", digest.message(0), cron="0 8 1 1 *", timezone="Asia/Tokyo")
    broker.close()
    database.query(
        """
        INSERT INTO dramatiq.stored_schedule (name, kind, message, spec, overlap, next_tick)
        SELECT md5(n::text), kind, replace(message, '"args":[0]', '"args":[' || n || ']'),
            spec, overlap, next_tick
        FROM dramatiq.stored_schedule, generate_series(1, %s) AS n;
        ANALYZE
        """,
        [STORED - 1],
    )


def schedules(servers: Servers) -> Figures:
    with servers.scratch() as target, Database(target.dsn) as database:
        migrate(database)
        with booted(database, target.dsn):
            figures = {"no stored schedules: idle CPU ms/s": idle_cost(database)}
            store_schedules(database, target.dsn)
            figures[f"{STORED:,} stored schedules: idle CPU ms/s"] = idle_cost(database)
            with booted(database, target.dsn, beside=1):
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
