"""Async jobs, and the threads that a worker needs."""

import time

import psutil

from benchmarks.compare import Comparison, Figures
from benchmarks.harness import PEERS, Peer, Servers, cpu_seconds, family, rss_mib
from benchmarks.run import run_on

APP = "benchmarks.async_app"
OURS = Peer("Mainline Jobs", "mainline_async")
[PGQUEUER] = [peer for peer in PEERS if peer.adapter == "pgqueuer"]


def async_drain(servers: Servers) -> Figures:
    """Empty `async def` jobs, at a budget of 100."""
    PGQUEUER.install()
    ours, theirs = (Comparison(servers, peer).drain_at(100) for peer in (OURS, PGQUEUER))
    return {
        "async jobs/s at 100": ours,
        "async jobs/s at 100: PgQueuer": theirs,
        "async jobs at 100: times PgQueuer": ours / theirs,
    }


def in_flight(servers: Servers) -> Figures:
    """The peaks of a worker that starts 10,000 async jobs, holds them all for 4 s, and finishes them."""
    count = 10_000
    with run_on(servers) as run:
        run.env |= {"MAINLINE_APP": APP}
        run.fill(count, "wait")
        worker = run.worker(budget=count)
        threads = 0

        def sample_until(state: str) -> None:
            nonlocal threads
            while run.value("SELECT count(*) FROM dramatiq.job WHERE state = %s", state) < count:
                for _ in range(10):
                    threads = max(threads, _threads(worker.pid))
                    time.sleep(0.02)

        sample_until("running")
        time.sleep(1.5)
        before = cpu_seconds(worker.pid)
        time.sleep(2)
        cpu = (cpu_seconds(worker.pid) - before) / 2
        sample_until("done")
        assert run.value("SELECT count(*) FROM dramatiq.history") == count, "a job ran twice"
        return {
            "10,000 async jobs in flight: threads": threads,
            "10,000 async jobs in flight: RSS MiB": rss_mib(worker.pid, "VmHWM"),
            "10,000 async jobs in flight: CPU % while they wait": 100 * cpu,
        }


def idle_threads(servers: Servers) -> Figures:
    """Of a worker whose budgets add up to 2,000."""
    figures: Figures = {}
    for queues in (5, 100):
        with run_on(servers) as run:
            run.env |= {"MAINLINE_APP": APP, "QUEUES": str(queues)}
            worker = run.worker(budget=2000)
            run.release_to(queues)
            time.sleep(3)
            figures[f"idle threads, budgets of 2,000 in {queues} queues"] = _threads(worker.pid)
    return figures


def _threads(pid: int) -> int:
    """Of the worker and its supervisor."""
    return sum(psutil.Process(one).num_threads() for one in family(pid))
