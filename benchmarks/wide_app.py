"""An app with as many queues and kinds as QUEUES and KINDS say."""

import os

import dramatiq

from mainline_jobs import Broker, actor, registry

broker = Broker()
dramatiq.set_broker(broker)

QUEUES, KINDS = int(os.environ["QUEUES"]), int(os.environ["KINDS"])
for n in range(QUEUES):
    registry.add_queue(f"queue_{n}", budget=1 if QUEUES > 1 else 10)
for n in range(KINDS):
    registry.add_kind(f"kind_{n}", queue=f"queue_{n % QUEUES}")
    actor(lambda n: None, actor_name=f"kind_{n}")
