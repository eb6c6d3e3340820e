"""The app of the scenario on the history: a steady stream, a hog and its victim, all in one queue."""

import time
from datetime import timedelta

import dramatiq

from mainline_jobs import Broker, actor, registry

BUDGET = 10
broker = Broker()
dramatiq.set_broker(broker)
registry.add_queue("bench", budget=BUDGET, max_wait=timedelta(seconds=5))
for name in ("stream", "scan", "digest"):
    registry.add_kind(name, queue="bench")


@actor
def stream(n: int) -> None:
    pass


@actor(priority=-1)
def scan(seconds: float) -> None:
    time.sleep(seconds)


@actor
def digest() -> None:
    pass


def send_steadily(rate: int, seconds: float) -> None:
    began, batch = time.monotonic(), rate // 10
    for tenth in range(int(seconds * 10)):
        time.sleep(max(began + tenth / 10 - time.monotonic(), 0))
        broker.enqueue_many([stream.message(n) for n in range(batch)])


def starve(seconds: float) -> None:
    broker.enqueue_many(scan.message_with_options(args=[seconds + 0.5], tenant="acme") for _ in range(BUDGET))
    running = "SELECT count(*) FROM dramatiq.queue WHERE state = 'consumed' AND kind = 'scan'"
    while broker.database.query(running) != [(BUDGET,)]:
        time.sleep(0.1)
    time.sleep(0.3)
    digest.send_with_options(tenant="globex")
