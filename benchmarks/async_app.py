"""An app of async jobs, whose BUDGET is split among as many queues as QUEUES says."""

import asyncio
import os

import dramatiq

from mainline_jobs import Broker, actor, registry

broker = Broker()
dramatiq.set_broker(broker)

QUEUES = int(os.environ.get("QUEUES", "1"))
BUDGET = int(os.environ["BUDGET"]) // QUEUES
registry.add_queue("bench", budget=BUDGET)
registry.add_kind("wait", queue="bench")
for n in range(1, QUEUES):
    registry.add_queue(f"queue_{n}", budget=BUDGET)
    registry.add_kind(f"kind_{n}", queue=f"queue_{n}")
    actor(lambda: None, actor_name=f"kind_{n}")

IN_FLIGHT = 10_000
_started = 0
_all_started = asyncio.Event()


@actor
async def wait(n: int) -> None:
    """Ends a few seconds after all have started, which they can only do if all run at once."""
    global _started
    if (_started := _started + 1) == IN_FLIGHT:
        _all_started.set()
    await _all_started.wait()
    await asyncio.sleep(4)
