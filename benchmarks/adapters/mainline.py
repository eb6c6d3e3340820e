"""Mainline Jobs through its own command, with every default on."""

import os
import runpy
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import dramatiq

from benchmarks import probe
from benchmarks.adapters import Target
from mainline_jobs import Actor, Broker, actor, registry

COMMAND = Path(sys.executable).with_name("mainline-jobs")
_TERMS: dict[str, Callable[[int], object]] = {
    "delay": lambda n: 60_000,
    "unique_key": lambda n: f"{os.getpid()}:{n}",
    "concurrency_key": lambda n: n % 100,
    "tenant": lambda n: f"tenant-{n % 1000}",
}


def _declare(target: Target, budget: int = 1, job: Callable[[int], object] = probe.job) -> Actor:
    os.environ |= {"DATABASE_URL": target.dsn, "MAINLINE_APP": __name__}
    dramatiq.set_broker(Broker())
    registry.add_queue("bench", budget=budget)
    registry.add_kind("noop", queue="bench")
    return actor(job, actor_name="noop")


def setup(target: Target) -> None:
    subprocess.run([COMMAND, "migrate"], env=os.environ | {"DATABASE_URL": target.dsn}, check=True)


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    noop = _declare(target)
    for batch in batches:
        noop.broker.enqueue_many([noop.message(n) for n in batch])


def send(target: Target, values: Iterable[int], term: str | None = None) -> None:
    noop = _declare(target)
    for n in values:
        if term is None:
            noop.send(n)
        else:
            noop.send_with_options(args=[n], **{term: _TERMS[term](n)})


def asend(target: Target) -> Callable[[int], Awaitable[object]]:
    return _declare(target).asend


def work(target: Target, concurrency: int, job: Callable[[int], object] = probe.job) -> None:
    _declare(target, concurrency, job)
    sys.argv = [str(COMMAND), "worker", "bench"]
    runpy.run_path(str(COMMAND), run_name="__main__")
