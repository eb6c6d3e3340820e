"""The boot check, which compares a registry's declarations with a broker's actors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import dramatiq

from mainline_jobs.errors import nearest
from mainline_jobs.limits import NamedLimit, undeclared
from mainline_jobs.packages import Package
from mainline_jobs.routes import CALLBACKS, Queue, Route


@dataclass(frozen=True)
class BootCheck:
    """Each method returns one sort of problem, as sentences that name the fix."""

    broker: dramatiq.Broker
    queues: Mapping[str, Queue]
    routes: Mapping[str, Route]
    renamed: Mapping[str, Route]
    packages: Mapping[str, Package]
    limits: Mapping[str, NamedLimit]
    duplicates: Sequence[str]
    own_queues: Mapping[str, str]  # By kind, the `queue_name` of an actor whose route has overruled it.

    def problems(self) -> list[str]:
        found = [*self.duplicates, *self.unresolved(), *self.dead_routes(), *self.empty_queues()]
        found += self.unused_limits()
        if not self.queues and not found:
            found.append("no queue is declared. Declare one with registry.add_queue(name, budget=...).")
        return found

    def unresolved(self) -> list[str]:
        """Actors, callbacks and routes that do not lead to a declared queue or limit."""
        found, known = [], {*self.broker.actors, *self.renamed}
        for kind, actor in self.broker.actors.items():
            route = self.routes.get(kind)
            # The route overrules an actor's own queue_name, which a library's actor cannot get right. But an
            # actor that names another of the app's queues is a mistake. "default" is only Dramatiq's default.
            named = self.own_queues.get(kind, "default")
            named = named if named != "default" and named in self.queues else actor.queue_name
            if renamed := self.renamed.get(kind):
                found.append(
                    f"actor {kind!r} has a former name of {renamed.kind!r}, routed at {renamed.place}. "
                    "Remove the actor, or take its name out of formerly."
                )
            elif route is None:
                hint = nearest(kind, self.routes.keys() - self.broker.actors.keys(), cutoff=0.8)
                found.append(
                    f"actor {kind!r} has no route.{hint} Add registry.add_kind({kind!r}, queue=...)."
                )
            elif route.queue != named:
                found.append(
                    f"actor {kind!r} says queue {named!r}, but is routed to {route.queue!r} at "
                    f"{route.place}. Use mainline_jobs.actor, or queue_name=registry.queue_for({kind!r})."
                )
            if (limit := actor.options.get("limit")) and limit not in self.limits:
                found.append(undeclared(kind, limit, self.limits))
            found += [
                f"actor {kind!r} has {option}={target!r}, which is no actor's name."
                + (nearest(target, self.broker.actors) or " Import the module that declares it.")
                for option in CALLBACKS
                if (target := actor.options.get(option))
                and getattr(target, "actor_name", str(target)) not in known
            ]
        return found + [
            f"kind {kind!r} is routed at {route.place} to {route.queue!r}, which is not declared."
            + (nearest(route.queue, self.queues) or " Declare it with registry.add_queue.")
            for kind, route in self.routes.items()
            if route.queue not in self.queues
        ]

    def dead_routes(self) -> list[str]:
        """Routes and packages whose actors have not been declared."""
        found = [
            f"kind {kind!r}, routed at {route.place}, has no actor. "
            "Import the module that declares it, or remove the route."
            for kind, route in self.routes.items()
            if kind not in self.broker.actors
        ]
        used = {route.package for route in self.routes.values()}
        for name, package in self.packages.items():
            where = f"package {name!r}, routed at {package.place},"
            if name not in used:
                found.append(
                    f"{where} has no actor. Import the modules that declare them, or remove the route."
                )
            found += [
                f"{where} has actors in {module!r}, which is not imported. Import it, or exclude it."
                for module in package.unimported()
            ]
        return found

    def empty_queues(self) -> list[str]:
        used = {route.queue for route in self.routes.values()}
        return [
            f"queue {name!r}, declared at {queue.place}, has no kind. Route a kind to it, or remove it."
            for name, queue in self.queues.items()
            if name not in used
        ]

    def unused_limits(self) -> list[str]:
        used = {actor.options.get("limit") for actor in self.broker.actors.values()}
        return [
            f"limit {name!r}, declared at {limit.place}, has no actor. Give one limit={name!r}, or remove it."
            for name, limit in self.limits.items()
            if name not in used
        ]
