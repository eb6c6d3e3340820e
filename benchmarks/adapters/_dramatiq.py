"""What the Dramatiq brokers share: one actor, one Worker, default middleware."""

import threading
from collections.abc import Iterable

import dramatiq
from dramatiq.middleware import default_middleware

from benchmarks import probe
from benchmarks.adapters import Target


def url(target: Target) -> str:
    """The PostgreSQL brokers take their URL apart, and lose its two slashes if nothing comes after them."""
    return target.dsn.replace(":///", "://@/")


def middleware() -> list[dramatiq.Middleware]:
    # Prometheus is a default in Dramatiq 1 only; without it both versions run the same stack.
    return [m() for m in default_middleware if m.__name__ != "Prometheus"]


def declare(broker: dramatiq.Broker) -> dramatiq.Actor:
    dramatiq.set_broker(broker)
    if "noop" in broker.actors:
        return broker.get_actor("noop")
    return dramatiq.actor(probe.job, actor_name="noop", broker=broker)


def send(broker: dramatiq.Broker, values: Iterable[int]) -> None:
    actor = declare(broker)
    for n in values:
        actor.send(n)


def work(broker: dramatiq.Broker, concurrency: int) -> None:
    declare(broker)
    broker.emit_after("process_boot")
    dramatiq.Worker(broker, worker_threads=concurrency).start()
    threading.Event().wait()
