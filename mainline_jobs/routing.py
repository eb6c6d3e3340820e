"""The central registry: which queues exist, and the one queue that each kind goes to."""

import os
import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import MappingProxyType
from typing import Any

import dramatiq
import dramatiq.broker

from mainline_jobs.boot_check import BootCheck
from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError, nearest
from mainline_jobs.limits import NamedLimit, Rate, make_limit
from mainline_jobs.packages import Package
from mainline_jobs.routes import (
    CALLBACKS,
    Queue,
    Route,
    check_names,
    check_queue,
    check_queue_name,
    check_route,
)

__all__ = ["CALLBACKS", "Queue", "Registry", "Route", "module_of", "registry"]


class Registry:
    """An app's queues, routes and named limits. There is no default queue.

    Most apps use the global `mainline_jobs.registry`. Any module may add to it when it is imported, so a
    subpackage can own its queue and kinds, as long as the app's module imports them all. No method needs a
    database.

    Attributes:
        queues: The declared queues by name, read-only, as in `registry.queues["mail"].budget`.
        routes: The routes by kind, read-only.
        limits: The named limits by name, read-only.
    """

    def __init__(self) -> None:
        self._queues: dict[str, Queue] = {}
        self._routes: dict[str, Route] = {}
        self._packages: dict[str, Package] = {}
        self._limits: dict[str, NamedLimit] = {}
        self._by_any_name: dict[str, Route] = {}
        self._renamed: dict[str, Route] = {}
        self.queues: Mapping[str, Queue] = MappingProxyType(self._queues)
        self.routes: Mapping[str, Route] = MappingProxyType(self._routes)
        self.packages: Mapping[str, Package] = MappingProxyType(self._packages)
        self.limits: Mapping[str, NamedLimit] = MappingProxyType(self._limits)
        # The routes by their kinds' present and former names, and by the former names alone.
        self.by_any_name: Mapping[str, Route] = MappingProxyType(self._by_any_name)
        self.renamed: Mapping[str, Route] = MappingProxyType(self._renamed)
        # These errors are kept so that an app which catches one at import still fails the boot check.
        self.duplicates: list[str] = []
        self._modules: dict[str, str] = {}  # The module that defines each kind's actor.
        self._awaiting_route: dict[str, list[dramatiq.Actor[Any, Any]]] = {}
        self._own_queues: dict[str, str] = {}  # The `queue_name` of each actor whose route has overruled it.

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
        """Declare a queue, which has threads of its own in each worker that serves it.

        Args:
            name: Up to 46 ASCII letters, digits, `_`, `-` and `.`, starting with a letter or `_`. Dramatiq
                reserves the endings `.DQ` and `.XQ`.
            budget: How many of the queue's jobs one worker process runs at once.
            fleet_limit: How many of its jobs may run at once across all workers. By default there is no
                limit.
            max_wait: How long a ready job should wait at most. It changes nothing about how jobs run:
                `status`, the dashboard and the alerts report the waits that exceed it.
            tenant_limit: How many jobs each tenant may run at once in this queue, across all workers.
            fair: Whether kinds and tenants of equal priority share the threads evenly. With `False`, such
                jobs start in the order in which they came due. There is one exception: if over 16 tenants of
                a kind wait when a burst of over 256 jobs comes, the burst's later jobs may start first.
            keep: How long done and cancelled jobs are kept. The default is `Timings.keep`, 7 days.
            keep_dead: How long dead jobs are kept. By default they stay until they are retried or discarded.

        Raises:
            RoutingError: The queue is declared already, even with the same settings. Or the name is invalid,
                a count is not a whole number of at least 1, a duration is not a positive `timedelta`, or
                `keep` or `keep_dead` is over 50 years.
        """
        place = _caller()
        queue = Queue(name, budget, fleet_limit, max_wait, tenant_limit, fair, keep, keep_dead, place)
        check_queue(queue)
        if first := self._queues.get(name):
            raise self._duplicate(
                f"queue {name!r} is declared twice",
                f"with budget {first.budget} at {first.place}",
                f"with budget {budget} at {place}",
            )
        self._queues[name] = queue

    def add_kind(self, kind: str, queue: str, *, formerly: Iterable[str] = ()) -> None:
        """Route a kind to a queue. Call it before the kind's `@actor` is declared.

        A former name cannot later go to another kind, which would inherit the callbacks, schedules and
        idempotency keys that still hold it. The exception is a rollback after `formerly` has merged two
        routed kinds. To allow it for another name, such as for a rollback to a much older deploy, run
        `UPDATE dramatiq.kind_name SET merged = true WHERE name = 'the_old_name'`.

        Args:
            kind: The actor's name, of 1 to 200 printable characters.
            queue: The queue's name. It may be declared later, by another module.
            formerly: The kind's earlier names, oldest first. Their waiting, dead and cancelled jobs follow
                the kind, as do their schedules, pauses, keys, rate limits' counts, callbacks, pipeline steps
                and `step.call`s. It may name a kind that had its own route, to merge the two.

        Raises:
            RoutingError: A name is invalid, or is already routed or listed as a former name.
        """
        place = _caller()
        self._add_route(Route(kind, queue, place, check_names("formerly", formerly, place)))

    def add_kinds(self, kinds: Iterable[str], queue: str) -> None:
        """Route each of `kinds` to `queue`, as `add_kind` does, and with the same errors."""
        place = _caller()
        for kind in check_names("kinds", kinds, place):
            self._add_route(Route(kind, queue, place))

    def add_package(self, package: str, queue: str, *, exclude: Iterable[str] = ()) -> None:
        """Route every actor and Django task that a package or module defines.

        This imports nothing: each kind gets its route when its actor is declared. So a process that sends
        without importing the actors needs `add_kinds` instead.

        Args:
            package: A dotted name, such as `"shop.billing"`. The modules below it are included.
            queue: The queue's name.
            exclude: Kinds and modules to leave out. List any that is routed by name or by another package.

        Raises:
            RoutingError: A name is invalid, or the package or one of its kinds is routed twice.
        """
        place = _caller()
        if not (isinstance(package, str) and all(part.isidentifier() for part in package.split("."))):
            raise RoutingError(
                f"{package!r} at {place} cannot be a package. Give its dotted name, such as 'shop.billing'."
            )
        check_queue_name(queue, place)
        if first := self._packages.get(package):
            raise self._duplicate(
                f"package {package!r} is routed twice",
                f"to {first.queue!r} at {first.place}",
                f"to {queue!r} at {place}",
            )
        self._packages[package] = Package(package, queue, check_names("exclude", exclude, place), place)
        for kind, module in list(self._modules.items()):
            self.locate(kind, module)

    def locate(self, kind: str, module: str) -> None:
        # Records where a kind's actor is defined, and routes the kind if that module's package is routed.
        self._modules[kind] = module
        for package in self._packages.values():
            route = self._routes.get(kind)
            if package.covers(kind, module) and not (route and route.package == package.name):
                self._add_route(Route(kind, package.queue, package.place, package=package.name))

    def _add_route(self, route: Route) -> None:
        check_route(route)
        for name in route.names:
            if first := self._by_any_name.get(name):
                by_package = first.package or route.package
                raise self._duplicate(
                    f"kind {name!r} is routed twice",
                    _described(first, name),
                    _described(route, name),
                    ", or exclude the kind from its package" if by_package else "",
                )
        self._routes[route.kind] = route
        self._by_any_name.update(dict.fromkeys(route.names, route))
        self._renamed.update(dict.fromkeys(route.formerly, route))
        for actor in self._awaiting_route.pop(route.kind, ()):
            self.adopt(actor)

    def add_limit(self, name: str, *, rate: Rate | None = None, concurrency: int | None = None) -> None:
        """Declare a limit that all actors with `limit=name` share, across all queues and workers.

        An actor has one named limit at most, and may have its own rate limits too. The boot check refuses a
        `limit` that is not declared, and a limit that no actor has.

        Args:
            name: 1 to 200 printable characters.
            rate: `(count, period)`, such as `(100, timedelta(minutes=1))`. The costs of the jobs that start
                in any such period add up to `count` at most. A job costs 1 unless its send gives a `cost`. As
                a margin, each start counts for a twentieth of the period longer (a second at most), so
                declare the service's own figure.
            concurrency: How many of the jobs may run at once, whatever their costs. Jobs that started before
                a deploy added it are not counted.

        Raises:
            RoutingError: The limit is declared already, has neither a rate nor a concurrency, or has an
                invalid one.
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
        # Sets an actor's queue from its route, now or when the route is added, because an actor from a
        # library cannot know the app's queues.
        self.locate(actor.actor_name, module_of(actor.fn))
        route, own_queue, broker = self._routes.get(actor.actor_name), actor.queue_name, actor.broker
        if route is None:
            self._awaiting_route.setdefault(actor.actor_name, []).append(actor)
            return
        if route.formerly and (add_names := getattr(broker, "add_former_names", None)):
            add_names(route)
        if route.queue != own_queue:
            self._own_queues[route.kind] = own_queue
            actor.queue_name = route.queue
            broker.declare_queue(route.queue)
            if all(other.queue_name != own_queue for other in broker.actors.values()):
                broker.queues.pop(own_queue, None)  # Otherwise Dramatiq's own worker would serve that queue.

    def queue_for(self, kind: str) -> str:
        """Return the name of the queue that a kind is routed to, by its present or a former name.

        Raises:
            RoutingError: The kind has no route.
        """
        try:
            return self._by_any_name[kind].queue
        except KeyError:
            hint = nearest(kind, self._routes, cutoff=0.8)
            fix = f" Route it with registry.add_kind({kind!r}, queue=...)."
            raise RoutingError(f"kind {kind!r} has no queue.{hint or fix}") from None

    def oldest_name(self, kind: str) -> str:
        route = self._by_any_name.get(kind)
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
        """Run the boot check, as every worker does before it claims a job.

        One report lists all of these:

        - An actor with no route, or whose `queue_name` is another of the app's queues. The route overrules
          any other `queue_name`, so that a library's actors can be routed.
        - An actor whose `on_success`, `on_failure` or `on_retry_exhausted` names no actor.
        - A route with no actor, or to a queue that is not declared.
        - A routed package with no actor, or with a module that has an `@actor` or `@task` and has not been
          imported. The package's tests do not count.
        - An actor whose `limit` is not declared, or a limit that no actor has.
        - A queue with no kind, or no queue at all.
        - A second registration of anything, even if the app caught its error.

        Args:
            broker: The broker whose actors are checked. The default is Dramatiq's global one.

        Raises:
            RoutingError: The report.
            ConfigurationError: There is no broker.
        """
        # dramatiq.get_broker() would create a default broker for a server on localhost.
        if (broker := broker or dramatiq.broker.global_broker) is None:
            raise ConfigurationError("there is no broker to check. Call dramatiq.set_broker(Broker()) first.")
        if problems := self.problems(broker):
            count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
            lines = "\n".join("- " + problem.replace("\n", "\n  ") for problem in problems)
            raise RoutingError(f"the routing has {count}:\n{lines}")

    def problems(self, broker: dramatiq.Broker) -> list[str]:
        return self.boot_check(broker).problems()

    def boot_check(self, broker: dramatiq.Broker) -> BootCheck:
        return BootCheck(
            broker,
            self.queues,
            self.routes,
            self.renamed,
            self.packages,
            self.limits,
            self.duplicates,
            self._own_queues,
        )

    def _duplicate(self, what: str, first: str, second: str, other_fix: str = "") -> RoutingError:
        self.duplicates.append(f"{what}:\n  {first}\n  {second}\nKeep one of them{other_fix}.")
        return RoutingError(self.duplicates[-1])


def module_of(fn: object) -> str:
    return str(getattr(fn, "__module__", ""))


def _described(route: Route, name: str) -> str:
    how = f"with the package {route.package!r} " if route.package else ""
    if name != route.kind:
        how = f"as a former name of {route.kind!r} "
    return f"to {route.queue!r} {how}at {route.place}"


def _caller() -> str:
    frame = sys._getframe(2)
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"


registry = Registry()
"""The global registry, which a `Broker` uses unless it is given another."""
