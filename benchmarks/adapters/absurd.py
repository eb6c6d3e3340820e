"""Absurd: a task of five steps, on its threaded worker, which polls every 10 ms."""

import subprocess
import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path

from absurd_sdk import Absurd, TaskContext

from benchmarks import probe
from benchmarks.adapters import Target


def five_steps(n: int, context: TaskContext) -> None:
    for number in range(probe.STEPS):
        context.step(f"echo-{number}", partial(probe.echo, number))
    probe.job(n)


def _client(target: Target) -> Absurd:
    client = Absurd(target.dsn, queue_name="bench")
    client.register_task(name="five_steps")(five_steps)
    return client


def setup(target: Target) -> None:
    subprocess.run([Path(sys.executable).parent / "absurdctl", "init", "--database", target.dsn], check=True)
    _client(target).create_queue("bench")


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    client = _client(target)
    for n in chain.from_iterable(batches):
        client.spawn("five_steps", n)


def work(target: Target, concurrency: int) -> None:
    _client(target).start_worker(poll_interval=0.01, concurrency=concurrency)
