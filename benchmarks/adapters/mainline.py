"""Mainline Jobs through its own command, with every default on."""

import os
import runpy
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import dramatiq

from benchmarks import probe
from benchmarks.adapters import Target
from mainline_jobs import Broker, registry

COMMAND = Path(sys.executable).with_name("mainline-jobs")


def _declare(target: Target, budget: int = 1) -> dramatiq.Actor:
    os.environ |= {"DATABASE_URL": target.dsn, "MAINLINE_APP": __name__}
    dramatiq.set_broker(Broker())
    registry.add_queue("bench", budget=budget)
    registry.add_kind("noop", queue="bench")
    return dramatiq.actor(probe.job, actor_name="noop", queue_name="bench")


def setup(target: Target) -> None:
    subprocess.run([COMMAND, "migrate"], env=os.environ | {"DATABASE_URL": target.dsn}, check=True)


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    noop = _declare(target)
    for batch in batches:
        noop.broker.enqueue_many([noop.message(n) for n in batch])


def send(target: Target, values: Iterable[int]) -> None:
    noop = _declare(target)
    for n in values:
        noop.send(n)


def work(target: Target, concurrency: int) -> None:
    _declare(target, concurrency)
    sys.argv = [str(COMMAND), "worker", "bench"]
    runpy.run_path(str(COMMAND), run_name="__main__")
