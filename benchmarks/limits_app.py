"""Three kinds in three queues that call one mock API, and declare exactly the limit that it enforces."""

import os
import socket
from datetime import timedelta

import dramatiq

from mainline_jobs import Broker, actor, registry

broker = Broker()
dramatiq.set_broker(broker)
registry.add_limit("api", rate=(int(os.environ["TOKENS"]), timedelta(seconds=float(os.environ["PERIOD"]))))


def call(tokens: int) -> None:
    with socket.socket(socket.AF_UNIX) as api:
        api.connect(os.environ["API"])
        api.sendall(f"{tokens}\n".encode())
        api.recv(1)


kinds = {}
for name in ("classify", "embed", "summarise"):
    registry.add_queue(name, budget=8)
    registry.add_kind(name, queue=name)
    kinds[name] = actor(call, actor_name=name, limit="api")
