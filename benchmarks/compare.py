"""The measures that every peer takes. Each returns its figures by name."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from benchmarks.adapters import Target
from benchmarks.harness import ROOT, Peer, Servers, answer, cpu_seconds, percentile, pss_mib, rss_mib
from mainline_jobs.store import Database

Figures = dict[str, float]

DRAIN_SECONDS = 4.0
SEND_SECONDS = 3.0
SENDERS = 16
TASKS = 100
WARM_UP, SAMPLES, GAP = 10, 300, 0.03


def send_together(peer: Peer, target: Target, count: int, **options: object) -> float:
    """Sends a second, from so many processes at once."""
    with ExitStack() as stack:
        options |= {"bulk": False, "seconds": SEND_SECONDS, "together": True}
        senders = [stack.enter_context(peer.spawn("enqueue", target, **options)) for _ in range(count)]
        for sender in senders:
            sender.stdout.readline()
        for sender in senders:
            print(file=sender.stdin, flush=True)
        return sum(map(answer, senders))


@dataclass
class Comparison:
    servers: Servers
    peer: Peer
    _backlogs: dict[tuple[int, bool], int] = field(default_factory=dict)

    @contextmanager
    def _scratch(self) -> Iterator[Target]:
        with self.servers.scratch() as target:
            self.peer.call("setup", target)
            yield target

    @contextmanager
    def _delayed(self, target: Target) -> Iterator[Target]:
        postgres = self.servers.postgres
        name = f".s.PGSQL.{postgres.port}"
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                "benchmarks.delay",
                f"{folder}/{name}",
                postgres.socket_dir / name,
            ]
            with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as proxy:
                try:
                    proxy.stdout.readline()
                    yield replace(target, dsn=target.dsn.replace(str(postgres.socket_dir), folder))
                finally:
                    proxy.kill()

    def drain_at(self, concurrency: int, delayed: bool = False) -> float:
        def rate(count: int) -> float:
            with self._scratch() as target, ExitStack() as stack:
                self.peer.call("fill", target, count=count)
                with Database(target.dsn) as database:
                    database.query("ANALYZE; CHECKPOINT")
                target = stack.enter_context(self._delayed(target)) if delayed else target
                cap = 3 * DRAIN_SECONDS
                starts = self.peer.call("work", target, concurrency=concurrency, count=count, cap=cap)
            starts = [start for start in starts if start]
            return (len(starts) - 1) / (max(starts) - min(starts))

        # A first, uncounted run sizes the backlog, so that every peer drains for about as long.
        if (concurrency, delayed) not in self._backlogs:
            first = rate(2000)
            self._backlogs[concurrency, delayed] = int(
                (rate(int(first)) if first > 4000 else first) * DRAIN_SECONDS
            )
        return rate(self._backlogs[concurrency, delayed])

    def drain(self) -> Figures:
        return {"jobs/s at 10": self.drain_at(10), "jobs/s at 100": self.drain_at(100)}

    def send(self) -> Figures:
        with self._scratch() as target:
            figures = {"sends/s": self.peer.call("enqueue", target, bulk=False, seconds=SEND_SECONDS)}
        with self._scratch() as target:
            figures[f"sends/s, {SENDERS} senders"] = send_together(self.peer, target, SENDERS)
        if self.peer.awaits:
            with self._scratch() as target:
                rate = self.peer.call("await_sends", target, tasks=TASKS, seconds=SEND_SECONDS)
                figures[f"awaited sends/s, {TASKS} tasks"] = rate
        if self.peer.bulk:
            with self._scratch() as target:
                figures["bulk/s"] = self.peer.call("enqueue", target, bulk=True, seconds=SEND_SECONDS)
        return figures

    def idle(self) -> Figures:
        """The footprint of a worker that has had no job yet, then the time from a send to its start."""
        count = WARM_UP + SAMPLES
        with (
            self._scratch() as target,
            self.peer.spawn("work", target, concurrency=10, count=count, cap=60) as worker,
        ):
            time.sleep(3)
            before = cpu_seconds(worker.pid)
            time.sleep(5)
            figures = {
                "idle CPU %": (cpu_seconds(worker.pid) - before) / 5 * 100,
                "idle RSS MiB": rss_mib(worker.pid),
                "idle PSS MiB": pss_mib(worker.pid),
                "idle connections": self._connections(target),
            }
            sent = self.peer.call("trickle", target, count=count, gap=GAP)
            started = answer(worker)
        waits = [((started[n] or float("inf")) - sent[n]) * 1e3 for n in range(WARM_UP, count)]
        return figures | {"pick-up p50 ms": percentile(waits, 0.5), "pick-up p99 ms": percentile(waits, 0.99)}

    def delayed(self) -> Figures:
        """With a millisecond between the peer and PostgreSQL."""
        if "redis" in self.peer.adapter:
            return {}
        with self._scratch() as target, self._delayed(target) as far:
            sends = self.peer.call("enqueue", far, bulk=False, seconds=SEND_SECONDS / 2)
        return {"1 ms away: jobs/s at 10": self.drain_at(10, delayed=True), "1 ms away: sends/s": sends}

    def _connections(self, target: Target) -> int:
        with Database(self.servers.postgres.url) as database:
            [(count,)] = database.query(
                "SELECT count(*) FROM pg_stat_activity "
                "WHERE datname = %s AND backend_type = 'client backend'",
                [target.namespace],
            )
        return count + self.servers.redis_cli("CLIENT", "LIST").count(f"name={target.namespace}")


MEASURES = ("drain", "send", "idle", "delayed")
