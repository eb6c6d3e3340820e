"""Durable steps: against the systems that have them, and at ten times the size."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dramatiq

from benchmarks.compare import Comparison, Figures
from benchmarks.harness import Peer, Servers, cpu_seconds
from mainline_jobs import Broker, Registry
from mainline_jobs.store import Database

OURS = Peer("Mainline Jobs", "mainline_steps")
RIVALS = (
    Peer("DBOS", "dbos", ("dbos==3.9.*",)),
    Peer("Absurd", "absurd", ("absurd-sdk==0.5.*", "absurdctl==0.5.*", "psycopg[binary]")),
)
SLEEPERS = 100_000


def steps(servers: Servers) -> Figures:
    """Jobs of five stored steps, at a budget of 10."""
    figures = {}
    for peer in (OURS, *RIVALS):
        peer.install()
        figures[f"five-step jobs/s: {peer.name}"] = Comparison(servers, peer).drain_at(10)
    ours, *others = figures.values()
    return figures | {"five-step jobs: times the faster rival": ours / max(others)}


@contextmanager
def _working(servers: Servers) -> Iterator[tuple[Broker, int]]:
    """A broker to send with, and the pid of a worker."""
    with servers.scratch() as target:
        OURS.call("setup", target)
        broker = Broker(target.dsn, registry=Registry())
        broker.registry.add_queue("bench", budget=10)
        for kind in ("many_steps", "many_children", "sleeper"):
            broker.registry.add_kind(kind, queue="bench")
        with broker.database, OURS.spawn("work", target, concurrency=10, count=1, cap=3600) as worker:
            _until(broker.database, "SELECT EXISTS (SELECT FROM dramatiq.worker)")
            yield broker, worker.pid


def _until(database: Database, sql: str, *parameters: object) -> None:
    while not database.query(sql, parameters)[0][0]:
        time.sleep(0.2)


def _message(kind: str, argument: int) -> dramatiq.Message:
    return dramatiq.Message("bench", kind, (argument,), {}, {})


def _microseconds_each(servers: Servers, kind: str, count: int) -> float:
    """From the job's send to its end, after a small one to warm up."""
    with _working(servers) as (broker, _):
        for size in (50, count):
            id = broker.enqueue(_message(kind, size)).message_id
            _until(broker.database, "SELECT state IN ('done', 'dead') FROM dramatiq.job WHERE id = %s", id)
        sql = """
            SELECT date_part('epoch', changed_at - sent_at) FROM dramatiq.job WHERE id = %s AND state = 'done'
        """
        [(seconds,)] = broker.database.query(sql, [id])
    return seconds / count * 1e6


def long_jobs(servers: Servers) -> Figures:
    """The steps' figures include one replay."""
    figures = {}
    for kind, noun, count in (("many_steps", "step", 10_000), ("many_children", "child", 50_000)):
        small, large = (_microseconds_each(servers, kind, size) for size in (count // 10, count))
        figures[f"µs a {noun}, of {count // 10:,}"] = small
        figures[f"µs a {noun}, of {count:,}"] = large
        figures[f"cost of a {noun} at ten times the size"] = large / small
    return figures


def sleepers(servers: Servers) -> Figures:
    """The CPU of an idle worker and of its sessions in PostgreSQL."""

    def idle(database: Database, worker: int) -> tuple[float, float]:
        sql = "SELECT unnest(sessions) FROM dramatiq.worker"
        time.sleep(1)
        pids = [worker, *(pid for (pid,) in database.query(sql))]
        before = list(map(cpu_seconds, pids))
        time.sleep(10)
        own, *sessions = ((cpu_seconds(pid) - then) * 10 for pid, then in zip(pids, before, strict=True))
        return own, sum(sessions)

    with _working(servers) as (broker, worker):
        database = broker.database
        empty = idle(database, worker)
        broker.enqueue(_message("sleeper", 0))
        _until(database, "SELECT EXISTS (SELECT FROM dramatiq.queue WHERE hold = 'time')")
        # The others are copies of its rows, since running each would take minutes.
        for table, key in (("queue", "message_id"), ("attempt", "message_id"), ("step", "job")):
            sql = f"""
                INSERT INTO dramatiq.{table} SELECT copy.*
                FROM dramatiq.{table} AS one, generate_series(2, {SLEEPERS}) AS n,
                    json_populate_record(one, json_build_object('{key}', md5(n::text))) AS copy
            """
            database.query(sql, timeout=300)
        with database.connect() as connection:
            connection.query_alone("VACUUM ANALYZE")  # Or autovacuum's work would fall within the measure.
        full = idle(database, worker)
    return {
        f"idle CPU %, {who}, {name}": figure
        for name, figures in (("no jobs", empty), (f"{SLEEPERS:,} asleep", full))
        for who, figure in zip(("worker", "PostgreSQL"), figures, strict=True)
    }
