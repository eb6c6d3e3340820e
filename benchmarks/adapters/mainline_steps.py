"""Mainline Jobs with five stored steps in each job, and the jobs that `benchmarks.steps` scales."""

import os
import runpy
import sys
from collections.abc import Iterable
from datetime import timedelta

import dramatiq

from benchmarks import probe
from benchmarks.adapters import Target
from benchmarks.adapters.mainline import COMMAND
from benchmarks.adapters.mainline import setup as setup
from mainline_jobs import Actor, Broker, actor, registry, step


def five_steps(n: int) -> None:
    for number in range(probe.STEPS):
        step.run("echo", probe.echo, number)
    probe.job(n)


def many_steps(count: int) -> None:
    for number in range(count):
        step.run("echo", probe.echo, number)
    step.sleep("replay", timedelta(milliseconds=20))


def many_children(count: int) -> None:
    echo = dramatiq.get_broker().get_actor("echo")
    assert step.call("all", map(echo.message, range(count))) == list(range(count))


def sleeper(n: int) -> None:
    step.sleep("month", timedelta(days=30))


def _declare(target: Target, budget: int = 1) -> dict[str, Actor]:
    os.environ |= {"DATABASE_URL": target.dsn, "MAINLINE_APP": __name__}
    dramatiq.set_broker(Broker())
    registry.add_queue("bench", budget=budget)
    functions = (five_steps, many_steps, many_children, sleeper, probe.echo)
    for function in functions:
        registry.add_kind(function.__name__, queue="bench")
    return {function.__name__: actor(function, max_retries=0) for function in functions}


def fill(target: Target, batches: Iterable[list[int]]) -> None:
    job = _declare(target)["five_steps"]
    for batch in batches:
        job.broker.enqueue_many(map(job.message, batch))


def work(target: Target, concurrency: int) -> None:
    _declare(target, concurrency)
    sys.argv = [str(COMMAND), "worker", "bench"]
    runpy.run_path(str(COMMAND), run_name="__main__")
