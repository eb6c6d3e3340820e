"""A group's place among the workers: its claim connection, and what it publishes when it connects."""

import time
from collections.abc import Iterable, Sized
from dataclasses import replace
from datetime import datetime
from typing import Protocol

from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.store.catalog import PublishedRoute
from mainline_jobs.worker.app import App


def publish_registry(
    app: App, connection: Connection, only: str | None = None, *, overwrite: bool = True
) -> None:
    """Every queue and route, or `only` one queue's."""
    routes = []
    for name, route in sorted(app.registry.routes.items()):
        if only not in (None, route.queue):
            continue
        kind = app.kinds.get(name)
        rate = (kind and kind.rate_limit) or (None, None)
        tenant_rate = (kind and kind.tenant_rate_limit) or (None, None)
        routes.append(PublishedRoute(name, route.queue, kind.priority if kind else 0, *rate, *tenant_rate))
    queues = [queue for queue in app.registry.queues.values() if only in (None, queue.name)]
    catalog.publish(connection, queues, routes, overwrite=overwrite)


def publish_schedules(app: App, connection: Connection, queue: str, *, overwrite: bool = True) -> None:
    now = catalog.now(connection)
    schedules = {
        name: (kind.schedule.spec, kind.schedule.after(now))
        for name, kind in app.kinds.items()
        if kind.schedule and kind.actor.queue_name == queue
    }
    catalog.publish_schedules(connection, queue, schedules, overwrite=overwrite)


class Member(Protocol):
    """What a heartbeat reports on, and gives orders to."""

    queue: str
    budget: int
    stopping: bool
    error: str | None

    def stuck(self) -> Sized: ...

    def obey(self, budget: int | None, cancelled: Iterable[str]) -> None: ...


class Membership:
    def __init__(self, app: App, member: Member, max_budget: int | None = None) -> None:
        self._app = app
        self._member = member
        self._beat_at = 0.0
        self._published = False
        self._started_at: datetime | None = None
        self.identity = workers.Identity(member.queue, max_budget=max_budget)
        self.id = self.identity.id
        self.epoch = 0
        self.connection: Connection | None = None
        self.session: int | None = None

    def connect(self, budget: int, held: Iterable[tuple[str, int]]) -> Connection:
        """Connect and enter. A claim that is not in `held` was lost with its reply, and goes back."""
        app = self._app
        self.connection = connection = app.database.connect()
        routes = {name: kind.actor.queue_name for name, kind in app.kinds.items()}
        self.session = connection.session
        me = replace(self.identity, metrics_address=app.metrics_address)
        self._started_at = self._started_at or catalog.now(connection)  # A rescue does not make it newer.
        self.epoch = workers.enter(
            connection,
            me,
            epoch=self.epoch,
            budget=budget,
            routes=routes,
            held=held,
            started_at=self._started_at,
        )
        publish_registry(app, connection, overwrite=not self._published)
        publish_schedules(app, connection, self.identity.queue, overwrite=not self._published)
        self._published = True
        return connection

    def beat(self, connection: Connection) -> workers.Orders:
        """Send a heartbeat on either of the group's connections, and obey the answer."""
        member = self._member
        orders = workers.beat(
            connection,
            self.identity,
            other_session=None if connection is self.connection else self.session,
            budget=member.budget,
            stuck=len(member.stuck()),
            stopping=member.stopping,
        )
        self._beat_at = time.monotonic()
        member.obey(orders["budget"], orders["cancelled"])
        return orders

    def beat_if_late(self, connection: Connection) -> None:
        """Stand in for a keeper that has no connection or is held up: whoever claims must be seen to live."""
        if time.monotonic() - self._beat_at > 2 * self._app.timings.heartbeat.total_seconds():
            self.beat(connection)

    def publish(self, connection: Connection) -> None:
        """Make this group's settings and schedules the queue's."""
        publish_registry(self._app, connection, only=self.identity.queue)
        publish_schedules(self._app, connection, self.identity.queue)

    def disconnect(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None
