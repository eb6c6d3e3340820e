"""The three ways to run the same actors with the same number of threads."""

from dataclasses import dataclass

from mainline_actors.one_pool import SETTING, OnePool
from mainline_actors.routing import registry
from mainline_jobs import ConfigurationError, Registry

if isinstance(registry, OnePool):
    raise ConfigurationError(f"the demo sets {SETTING} for its own workers. Unset it.")


@dataclass(frozen=True)
class Layout:
    title: str
    registry: Registry
    one_pool: str = ""  # What its workers are given as MAINLINE_ONE_POOL.


def _pool(title: str, order: str) -> Layout:
    pool = OnePool(order)
    for route in registry.routes.values():
        pool.add_kind(route.kind, route.queue)
    return Layout(title, pool, order)


ARRIVAL = _pool("One pool, by arrival", "arrival")
FAIR = _pool("One fair pool", "fair")
ISOLATED = Layout("Nine queues", registry)
LAYOUTS = (ARRIVAL, FAIR, ISOLATED)
