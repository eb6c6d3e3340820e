"""The queues and kinds of the wide app, for its workers and for those who send to them."""

import time

from dramatiq import Actor

from mainline_jobs import Broker, actor


def sleep(seconds: float) -> None:
    if seconds > 0:
        time.sleep(seconds)


def declare(broker: Broker, queues: int, kinds: int, budget: int) -> list[Actor[[float], None]]:
    for n in range(queues):
        broker.registry.add_queue(f"queue_{n}", budget=budget)
    for n in range(kinds):
        broker.registry.add_kind(f"kind_{n}", queue=f"queue_{n % queues}")
    return [actor(sleep, actor_name=f"kind_{n}", broker=broker) for n in range(kinds)]
