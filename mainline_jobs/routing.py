"""The central registry: which queues exist, and the one queue that each kind goes to."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from types import MappingProxyType
from typing import Any

import dramatiq
import dramatiq.broker

from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError, nearest
from mainline_jobs.limits import NamedLimit, Rate, make_limit, undeclared
from mainline_jobs.packages import Package

# A channel name holds 63 bytes, and a queue's channel is dramatiq.<queue>.enqueue.
MAX_QUEUE_NAME = 46
MAX_KIND_NAME = 200
MAX_KEEP = timedelta(days=50 * 366)  # PostgreSQL 14 reads no interval of 2**31 seconds.
CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted")
_QUEUE_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9._-]*")


@dataclass(frozen=True)
class Queue:
    name: str
    budget: int
    fleet_limit: int | None = None
    max_wait: timedelta | None = None
    tenant_limit: int | None = None
    fair: bool = True
    keep: timedelta | None = None
    keep_dead: timedelta | None = None
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class Route:
    kind: str
    queue: str
    place: str = field(default="", compare=False)
    formerly: tuple[str, ...] = ()  # Its earlier names, oldest first.
    package: str | None = None  # The package that it was routed with.


class Registry:
    """Queues, routes and named limits, added at import time. There is no default queue."""

    def __init__(self) -> None:
        self._queues: dict[str, Queue] = {}
        self._routes: dict[str, Route] = {}
        self._packages: dict[str, Package] = {}
        self._renamed: dict[str, Route] = {}  # By former name.
        self._modules: dict[str, str] = {}  # Where each kind's actor is defined.
        self.packages: Mapping[str, Package] = MappingProxyType(self._packages)
        self.renamed: Mapping[str, Route] = MappingProxyType(self._renamed)
        self.queues: Mapping[str, Queue] = MappingProxyType(self._queues)
        self.routes: Mapping[str, Route] = MappingProxyType(self._routes)
        self._limits: dict[str, NamedLimit] = {}
        self.limits: Mapping[str, NamedLimit] = MappingProxyType(self._limits)
        # Kept so that an app which swallows the error at import still fails the boot check.
        self.duplicates: list[str] = []
        self._awaiting_route: dict[str, list[dramatiq.Actor[Any, Any]]] = {}
        self._overruled: dict[str, str] = {}  # The queue that each adopted actor named itself.

    def add_queue(
        self,
        name: str,
        budget: int,
        *,
        fleet_limit: int | None = None,
        max_wait: timedelta | None = None,
        tenant_limit: int | None = None,
        fair: bool = True,
        keep: timedelta | None = None,
        keep_dead: timedelta | None = None,
    ) -> None:
        place = _caller()
        _check_queue_name(name, place)
        _check_count(name, "budget", budget, place)
        if fleet_limit is not None:
            _check_count(name, "fleet_limit", fleet_limit, place)
        if tenant_limit is not None:
            _check_count(name, "tenant_limit", tenant_limit, place)
        if not isinstance(fair, bool):
            raise RoutingError(f"queue {name!r} has fair={fair!r} at {place}. Give True or False.")
        if max_wait is not None and not (isinstance(max_wait, timedelta) and max_wait > timedelta(0)):
            raise RoutingError(
                f"queue {name!r} has max_wait={max_wait!r} at {place}. "
                "Give a positive timedelta, such as timedelta(seconds=5)."
            )
        _check_retention(name, "keep", keep, place)
        _check_retention(name, "keep_dead", keep_dead, place)
        if first := self._queues.get(name):
            raise self._duplicate(
                f"queue {name!r} is declared twice",
                f"with budget {first.budget} at {first.place}",
                f"with budget {budget} at {place}",
            )
        self._queues[name] = Queue(
            name, budget, fleet_limit, max_wait, tenant_limit, fair, keep, keep_dead, place
        )

    def add_kind(self, kind: str, queue: str, *, formerly: Iterable[str] = ()) -> None:
        """Route a kind. Its queue may be declared later, by another module.

        `formerly` lists the names that it has had, oldest first. Whatever has one of them follows it.
        """
        place = _caller()
        self._add_route(Route(kind, queue, place, _names("formerly", formerly, place)))

    def add_kinds(self, kinds: Iterable[str], queue: str) -> None:
        place = _caller()
        for kind in _names("kinds", kinds, place):
            self._add_route(Route(kind, queue, place))

    def add_package(self, package: str, queue: str, *, exclude: Iterable[str] = ()) -> None:
        """Route each actor that a package or module defines, but for the kinds and modules in `exclude`."""
        place = _caller()
        if not (isinstance(package, str) and all(part.isidentifier() for part in package.split("."))):
            raise RoutingError(
                f"{package!r} at {place} cannot be a package. Give its dotted name, such as 'shop.billing'."
            )
        _check_queue_name(queue, place)
        if first := self._packages.get(package):
            raise self._duplicate(
                f"package {package!r} is routed twice",
                f"to {first.queue!r} at {first.place}",
                f"to {queue!r} at {place}",
            )
        self._packages[package] = Package(package, queue, _names("exclude", exclude, place), place)
        for kind, module in list(self._modules.items()):
            self.locate(kind, module)

    def locate(self, kind: str, module: str) -> None:
        """Note the module of a kind's actor, and route the kind if its package has a route."""
        self._modules[kind] = module
        for package in self._packages.values():
            route = self._routes.get(kind)
            if package.covers(kind, module) and not (route and route.package == package.name):
                self._add_route(Route(kind, package.queue, package.place, package=package.name))

    def _add_route(self, route: Route) -> None:
        names = (route.kind, *route.formerly)
        for name in names:
            if not is_kind_name(name):
                raise RoutingError(
                    f"{name!r} at {route.place} cannot be a kind. "
                    f"Give the actor's name: 1 to {MAX_KIND_NAME} printable characters."
                )
            if names.count(name) > 1:
                raise RoutingError(
                    f"kind {route.kind!r} at {route.place} has the name {name!r} twice. "
                    "In formerly, list each of its other names once."
                )
        _check_queue_name(route.queue, route.place)
        for name in names:
            if first := self._routes.get(name) or self._renamed.get(name):
                by_package = first.package or route.package
                raise self._duplicate(
                    f"kind {name!r} is routed twice",
                    _described(first, name),
                    _described(route, name),
                    ", or exclude the kind from its package" if by_package else "",
                )
        self._routes[route.kind] = route
        self._renamed.update(dict.fromkeys(route.formerly, route))
        for actor in self._awaiting_route.pop(route.kind, ()):
            self.adopt(actor)

    def add_limit(self, name: str, *, rate: Rate | None = None, concurrency: int | None = None) -> None:
        """Declare a limit that the actors with `limit=name` share, across all queues and workers.

        Their jobs' costs add up to no more than `rate` in any window, and `concurrency` of them run at once.
        """
        place = _caller()
        try:
            limit = make_limit(name, rate, concurrency, place)
        except OptionError as error:
            raise RoutingError(f"limit {name!r:.80} at {place}: {error}") from None
        if first := self._limits.get(name):
            raise self._duplicate(f"limit {name!r} is declared twice", f"at {first.place}", f"at {place}")
        self._limits[name] = limit

    def adopt(self, actor: dramatiq.Actor[Any, Any]) -> None:
        """Give an actor its route's queue, now or once it has one. A library's cannot know the app's."""
        self.locate(actor.actor_name, module_of(actor.fn))
        route, said, broker = self._routes.get(actor.actor_name), actor.queue_name, actor.broker
        if route is None:
            self._awaiting_route.setdefault(actor.actor_name, []).append(actor)
            return
        if route.formerly and (add_names := getattr(broker, "add_former_names", None)):
            add_names(route)
        if route.queue != said:
            self._overruled[route.kind] = said
            actor.queue_name = route.queue
            broker.declare_queue(route.queue)
            if all(other.queue_name != said for other in broker.actors.values()):
                broker.queues.pop(said, None)  # Or Dramatiq's own worker would try to serve it.

    def queue_for(self, kind: str) -> str:
        try:
            return (self._routes.get(kind) or self._renamed[kind]).queue
        except KeyError:
            hint = nearest(kind, self._routes, cutoff=0.8)
            fix = f" Route it with registry.add_kind({kind!r}, queue=...)."
            raise RoutingError(f"kind {kind!r} has no queue.{hint or fix}") from None

    def oldest_name(self, kind: str) -> str:
        route = self._routes.get(kind) or self._renamed.get(kind)
        return route.formerly[0] if route and route.formerly else kind

    def declared(self, name: str) -> Queue:
        try:
            return self._queues[name]
        except (KeyError, TypeError):
            fix = f" Declare it with registry.add_queue({name!r}, budget=...)."
            raise RoutingError(
                f"queue {name!r} is not declared.{nearest(name, self._queues) or fix}"
            ) from None

    def check(self, broker: dramatiq.Broker | None = None) -> None:
        """Raise one report of everything that is wrong between the routes and the broker's actors."""
        # Not get_broker, which would make a default one for a server on localhost.
        if (broker := broker or dramatiq.broker.global_broker) is None:
            raise ConfigurationError("there is no broker to check. Call dramatiq.set_broker(Broker()) first.")
        if problems := self.problems(broker):
            count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
            lines = "\n".join("- " + problem.replace("\n", "\n  ") for problem in problems)
            raise RoutingError(f"the routing has {count}:\n{lines}")

    def problems(self, broker: dramatiq.Broker) -> list[str]:
        found = [*self.duplicates, *self.unresolved(broker), *self.dead_routes(broker), *self.empty_queues()]
        found += self.unused_limits(broker)
        if not self._queues and not found:
            found.append("no queue is declared. Declare one with registry.add_queue(name, budget=...).")
        return found

    def unresolved(self, broker: dramatiq.Broker) -> list[str]:
        found, known = [], {*broker.actors, *self._renamed}
        for kind, actor in broker.actors.items():
            route = self._routes.get(kind)
            # To name another of the app's queues contradicts the route. Dramatiq's default names none.
            said = self._overruled.get(kind, "default")
            said = said if said != "default" and said in self._queues else actor.queue_name
            if renamed := self._renamed.get(kind):
                found.append(
                    f"actor {kind!r} has a former name of {renamed.kind!r}, routed at {renamed.place}. "
                    "Remove the actor, or take its name out of formerly."
                )
            elif route is None:
                hint = nearest(kind, self._routes.keys() - broker.actors.keys(), cutoff=0.8)
                found.append(
                    f"actor {kind!r} has no route.{hint} Add registry.add_kind({kind!r}, queue=...)."
                )
            elif route.queue != said:
                found.append(
                    f"actor {kind!r} says queue {said!r}, but is routed to {route.queue!r} at "
                    f"{route.place}. Use mainline_jobs.actor, or queue_name=registry.queue_for({kind!r})."
                )
            if (limit := actor.options.get("limit")) and limit not in self._limits:
                found.append(undeclared(kind, limit, self._limits))
            found += [
                f"actor {kind!r} has {option}={target!r}, which is no actor's name."
                + (nearest(target, broker.actors) or " Import the module that declares it.")
                for option in CALLBACKS
                if (target := actor.options.get(option))
                and getattr(target, "actor_name", str(target)) not in known
            ]
        return found + [
            f"kind {kind!r} is routed at {route.place} to {route.queue!r}, which is not declared."
            + (nearest(route.queue, self._queues) or " Declare it with registry.add_queue.")
            for kind, route in self._routes.items()
            if route.queue not in self._queues
        ]

    def dead_routes(self, broker: dramatiq.Broker) -> list[str]:
        found = [
            f"kind {kind!r}, routed at {route.place}, has no actor. "
            "Import the module that declares it, or remove the route."
            for kind, route in self._routes.items()
            if kind not in broker.actors
        ]
        used = {route.package for route in self._routes.values()}
        for name, package in self._packages.items():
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
        used = {route.queue for route in self._routes.values()}
        return [
            f"queue {name!r}, declared at {queue.place}, has no kind. Route a kind to it, or remove it."
            for name, queue in self._queues.items()
            if name not in used
        ]

    def unused_limits(self, broker: dramatiq.Broker) -> list[str]:
        used = {actor.options.get("limit") for actor in broker.actors.values()}
        return [
            f"limit {name!r}, declared at {limit.place}, has no actor. Give one limit={name!r}, or remove it."
            for name, limit in self._limits.items()
            if name not in used
        ]

    def _duplicate(self, what: str, first: str, second: str, other_fix: str = "") -> RoutingError:
        self.duplicates.append(f"{what}:\n  {first}\n  {second}\nKeep one of them{other_fix}.")
        return RoutingError(self.duplicates[-1])


def is_kind_name(kind: object) -> bool:
    return isinstance(kind, str) and 0 < len(kind) <= MAX_KIND_NAME and kind.isprintable()


def module_of(fn: object) -> str:
    return str(getattr(fn, "__module__", ""))


def _described(route: Route, name: str) -> str:
    how = f"with the package {route.package!r} " if route.package else ""
    if name != route.kind:
        how = f"as a former name of {route.kind!r} "
    return f"to {route.queue!r} {how}at {route.place}"


def _names(parameter: str, given: Iterable[str], place: str) -> tuple[str, ...]:
    # A set's order differs between processes, and they must agree on which name is the oldest.
    unordered = parameter == "formerly" and isinstance(given, set | frozenset)
    if isinstance(given, Iterable) and not isinstance(given, str) and not unordered:
        names = tuple(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise RoutingError(f"{parameter} at {place} is a list of names, such as ['send_receipt'], not {given!r}.")


def _check_queue_name(name: object, place: str) -> None:
    if not isinstance(name, str) or not _QUEUE_NAME.fullmatch(name):
        fix = "Start with a letter or '_', and go on with ASCII letters, digits, '_', '-' or '.'."
    elif len(name) > MAX_QUEUE_NAME:
        fix = f"Keep it to {MAX_QUEUE_NAME} characters."
    elif name.endswith((".DQ", ".XQ")):
        fix = "Dramatiq reserves the endings .DQ and .XQ."
    else:
        return
    raise RoutingError(f"{name!r} at {place} cannot be a queue's name. {fix}")


def _check_count(queue: str, setting: str, value: object, place: str) -> None:
    if type(value) is not int or not 1 <= value < 2**31:
        raise RoutingError(
            f"queue {queue!r} has {setting}={value!r} at {place}. Give a whole number of at least 1."
        )


def _check_retention(queue: str, setting: str, value: object, place: str) -> None:
    if value is not None and not (isinstance(value, timedelta) and timedelta(0) < value <= MAX_KEEP):
        raise RoutingError(
            f"queue {queue!r} has {setting}={value!r} at {place}. "
            "Give a positive timedelta of up to 50 years, such as timedelta(days=30)."
        )


def _caller() -> str:
    frame = sys._getframe(2)
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"


registry = Registry()
