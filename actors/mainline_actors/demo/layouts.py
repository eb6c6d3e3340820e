"""The two ways to run the same actors with the same number of threads."""

from dataclasses import dataclass

from mainline_jobs import Registry, registry


@dataclass(frozen=True)
class Layout:
    title: str
    app: str  # The module that its workers load.
    registry: Registry


def _one_queue() -> Registry:
    shared = Registry()
    threads = sum(queue.budget for queue in registry.queues.values())
    shared.add_queue("shared", budget=threads, max_wait=registry.queues["cron_short"].max_wait)
    for kind in registry.routes:
        shared.add_kind(kind, queue="shared")
    return shared


SHARED = Layout("One shared pool", "mainline_actors.demo.shared_pool", _one_queue())
ISOLATED = Layout("Nine queues", "mainline_actors", registry)
