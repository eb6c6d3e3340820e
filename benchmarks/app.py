"""The app that the scenarios run, with real workers."""

import os
import time

import dramatiq

from mainline_jobs import Broker, actor, registry

broker = Broker()
dramatiq.set_broker(broker)

registry.add_queue("bench", budget=int(os.environ.get("BUDGET", "10")))
registry.add_queue("cron", budget=2)
registry.add_kind("noop", queue="bench")
registry.add_kind("nap", queue="bench")
registry.add_kind("tick", queue="cron")


@actor
def noop(n: int) -> None:
    pass


@actor
def nap(n: int) -> None:
    time.sleep(0.05)


@actor
def tick(n: int) -> None:
    pass
