"""Applying the changes that a user proposes to the current budgets and routes, for a replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mainline_jobs.errors import RoutingError, nearest
from mainline_jobs.insight.plan.history import History
from mainline_jobs.insight.plan.replay import Flow, Rate
from mainline_jobs.routing import Queue, Registry


@dataclass(frozen=True)
class Setup:
    queues: Mapping[str, Queue]
    routes: Mapping[str, str]
    # A queue that is left out gets the number of workers that it usually had.
    workers: Mapping[str, int] = field(default_factory=dict)
    rates: Mapping[str, Sequence[Rate]] = field(default_factory=dict)
    tenant_rates: Mapping[str, Sequence[Rate]] = field(default_factory=dict)


@dataclass(frozen=True)
class Changes:
    registry: Registry | None = None
    budgets: Mapping[str, int] = field(default_factory=dict)
    routes: Mapping[str, str] = field(default_factory=dict)
    workers: Mapping[str, int] = field(default_factory=dict)


def propose(current: Setup, changes: Changes, history: History) -> Setup:
    queues, routes = dict(current.queues), dict(current.routes)
    if changes.registry is not None:
        queues = dict(changes.registry.queues)
        routes = {kind: route.queue for kind, route in changes.registry.routes.items()}
    kinds = routes.keys() | {kind for _, kind in history.flows}

    for kind, name in changes.routes.items():
        if kind not in kinds:
            raise RoutingError(f"kind {kind!r} has no route and no history.{nearest(kind, kinds)}")
        if name not in queues:
            if name not in changes.budgets:
                raise RoutingError(
                    f"queue {name!r} is not declared.{nearest(name, queues)} "
                    f"To try a new queue, add --budget {name}=N."
                )
            queues[name] = Queue(name, changes.budgets[name])
    for name in (*changes.budgets, *changes.workers):
        if name not in queues:
            fix = f" To try a new queue, add --route KIND={name}."
            raise RoutingError(f"queue {name!r} is not declared.{nearest(name, queues) or fix}")
    for name, budget in changes.budgets.items():
        queues[name] = replace(queues[name], budget=budget)
    workers = {**current.workers, **changes.workers}
    return replace(current, queues=queues, routes={**routes, **changes.routes}, workers=workers)


def destinations(history: History, current: Setup, proposed: Setup) -> dict[Flow, str]:
    """Return the queue in which each flow is replayed. A flow that has no declared queue is left out."""
    found = {}
    for flow, attempts in history.flows.items():
        queue, kind = flow
        route = proposed.routes.get(kind, queue)
        # If jobs ran in another queue while their kind's route was in use, they were sent there with
        # `queue=`. They stay in that queue.
        routed = history.flows.get(Flow(route, kind))
        beside_route = routed and routed[0].ready < attempts[-1].ready and route == current.routes.get(kind)
        if beside_route and queue in proposed.queues:
            found[flow] = queue
        elif route in proposed.queues:
            found[flow] = route
    return found


def count_workers(history: History, proposed: Setup, queue_of: Mapping[Flow, str]) -> dict[str, int]:
    """Return each queue's number of workers. A new queue gets as many as the queue its jobs come from."""
    known = {**history.workers, **proposed.workers}
    return {
        name: known.get(name)
        or max((known[source] for (source, _), target in queue_of.items() if target == name), default=1)
        for name in proposed.queues
    }
