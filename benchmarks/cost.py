"""What a job costs its database, from its send to its pruning. docs/how-to/shards.md sizes a shard by it."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import psutil

from benchmarks.compare import Figures
from benchmarks.harness import Servers
from benchmarks.loads import APP
from benchmarks.run import Run, run_on
from mainline_jobs.store import workers

RATE = 200  # Jobs a second, which is slow enough for each to have its own commit, wake-up and claim.
_TIDY = ("VACUUM dramatiq.queue, dramatiq.attempt, dramatiq.was_done", "CHECKPOINT")


class Cost(NamedTuple):
    cpu: float  # In seconds, over all of PostgreSQL's processes.
    wal: float  # In bytes.

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.cpu - other.cpu, self.wal - other.wal)


class Meter:
    def __init__(self, servers: Servers, run: Run) -> None:
        self._run = run
        self._server = psutil.Process(
            int((servers.postgres.data_dir / "postmaster.pid").read_text().split()[0])
        )

    def of(self, work: Callable[[], object]) -> Cost:
        before = self._so_far()
        work()
        return self._so_far() - before

    def _so_far(self) -> Cost:
        time.sleep(0.2)  # A backend that is ending counts once the server has waited for it.
        times = self._server.cpu_times()
        cpu = times.user + times.system + times.children_user + times.children_system
        for child in self._server.children():
            with suppress(psutil.NoSuchProcess):
                cpu += sum(child.cpu_times()[:2])
        return Cost(cpu, self._run.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))


def cost(servers: Servers) -> Figures:
    loads = {
        "plain, batched": ("each", 60_000, False),
        "plain, one at a time": ("each", 1_200, True),
        "mixed, batched": ("mixed", 20_000, False),
        "mixed, one at a time": ("mixed", 1_200, True),
    }
    return {
        f"{name}: {figure}": value
        for name, load in loads.items()
        for figure, value in cost_of(servers, *load).items()
    }


def cost_of(servers: Servers, jobs: str, count: int, singly: bool) -> Figures:
    code = f"broker.enqueue_many({jobs}({count}))"
    if singly:
        code = (
            f"began = time.monotonic()\nfor n, message in enumerate({jobs}({count})):\n"
            f"    time.sleep(max(began + n / {RATE} - time.monotonic(), 0))\n    broker.enqueue(message)"
        )
    with run_on(servers) as run:
        run.env["MAINLINE_APP"] = APP
        meter = Meter(servers, run)

        def send() -> None:
            assert run.python(code).wait() == 0

        def drain() -> None:
            run.release_to(1)
            while run.draining():
                pass

        run.pause()
        sending = meter.of(send)
        worker = run.worker("bench")
        while not run.value("SELECT count(*) FROM dramatiq.worker"):
            time.sleep(0.1)
        running = meter.of(drain)
        if singly:
            # The same sends again, now with a worker that takes each as it comes.
            running = meter.of(lambda: (send(), drain())) - sending
        worker.terminate()
        worker.wait()
        stored = run.value("SELECT count(*) FROM dramatiq.job WHERE state = 'done'")
        assert stored == count * (2 if singly else 1)
        size = run.value(
            "SELECT pg_total_relation_size('dramatiq.queue') + pg_total_relation_size('dramatiq.attempt')"
        )
        # A stored result would keep its job from being pruned for a while.
        run.database.query("UPDATE dramatiq.queue SET result_ttl = NULL WHERE result_ttl IS NOT NULL")
        pruning = meter.of(lambda: _prune(run))

    parts = {"send": (sending, count), "claim and finish": (running, count), "pruning": (pruning, stored)}
    cpu = {f"{name}, CPU µs": part.cpu / among * 1e6 for name, (part, among) in parts.items()}
    wal = {f"{name}, WAL bytes": part.wal / among for name, (part, among) in parts.items()}
    totals = {"in all, CPU µs": sum(cpu.values()), "in all, WAL bytes": sum(wal.values())}
    return cpu | wal | totals | {"kept, bytes": size / stored}


def _prune(run: Run) -> None:
    """With the vacuums and checkpoints that come before and after, since pruning is days after the rest."""
    with run.database.connect() as connection:
        for statement in _TIDY:
            connection.query_alone(statement)
        while workers.prune(connection, ["bench"], timedelta(0), 1000):
            pass
        for statement in _TIDY:
            connection.query_alone(statement)
    assert not run.value("SELECT count(*) FROM dramatiq.queue")
