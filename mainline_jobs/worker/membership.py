"""A group's place among the workers: its claim connection, its heartbeats and its reports."""

import time
from collections.abc import Callable, Iterable, Sized
from dataclasses import replace
from datetime import datetime
from typing import Protocol

from mainline_jobs.errors import MainlineError
from mainline_jobs.execution.claim import Claim
from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.store.workers import Trouble
from mainline_jobs.worker.app import App
from mainline_jobs.worker.peers import Watched


class Member(Watched, Protocol):
    """What a heartbeat reports on, and gives orders to."""

    queue: str
    budget: int
    held: dict[int, Claim]
    stopping: bool
    error: str | None

    def stuck(self) -> Sized: ...

    def obey(self, budget: int | None, cancelled: Iterable[Claim]) -> None: ...


class Membership:
    def __init__(self, app: App, member: Member, max_budget: int | None = None) -> None:
        self._app = app
        self._member = member
        self._beat_at = 0.0
        self._declaration: catalog.Declaration | None = None
        # Asked before each heartbeat. A group that has stalled sends none, so that its jobs are rescued.
        self.may_vouch: Callable[[], bool] = lambda: True
        self.stall: str | None = None
        self._started_at: datetime | None = None
        self.identity = workers.Identity(member.queue, max_budget=max_budget)
        self.id = self.identity.id
        self.epoch = 0
        self.connection: Connection | None = None
        self.session: int | None = None
        self.keeper_error: str | None = None  # Why the keeper's last try failed.

    def connect(self, budget: int, held: Iterable[tuple[str, int]]) -> Connection:
        """Connect and enter. A claim that is not in `held` was lost with its reply, and goes back."""
        self._app.peers.groups.add(self)
        with self._app.peers.dispatchers_gate.passing(self._member):
            return self._enter(budget, held)

    def _enter(self, budget: int, held: Iterable[tuple[str, int]]) -> Connection:
        app = self._app
        self.connection = connection = app.database.connect()
        self._report(connection)  # First, since it may be entering that fails.
        queue, declaration = self.identity.queue, app.peers.declaration()
        self.session = connection.session
        me = replace(self.identity, metrics_address=app.metrics_address)
        self._started_at = self._started_at or catalog.now(connection)  # A rescue does not make it newer.
        self.epoch = workers.enter(
            connection,
            me,
            epoch=self.epoch,
            budget=budget,
            routes=dict.fromkeys(declaration.kinds_by_queue[queue], queue),
            held=held,
            started_at=self._started_at,
            declaration=declaration.digest,
            timings=app.timings,
        )
        self._declaration = declaration
        return connection

    @property
    def beat_every(self) -> float:
        """In seconds. It is never stretched so far that a live group looks silent."""
        timings = self._app.timings
        stretched = min(timings.heartbeat * self._app.peers.pace, timings.stale * 0.6)
        return max(timings.heartbeat, stretched).total_seconds()

    def beat(self, connection: Connection) -> workers.Orders:
        """Send a heartbeat on either of the group's connections, and obey the answer."""
        member = self._member
        # The reply names jobs. By the time it comes, one may be held again, for the run that compensates.
        held = list(member.held.values())
        orders = workers.beat(
            connection,
            self.identity,
            other_session=None if connection is self.connection else self.session,
            budget=member.budget,
            stuck=len(member.stuck()),
            stopping=member.stopping,
        )
        self._beat_at = time.monotonic()
        cancelled = set(orders["cancelled"])
        member.obey(orders["budget"], [claim for claim in held if claim.row.id in cancelled])
        if orders["undeclared"] and self._declaration and self._started_at:
            catalog.declare(connection, self._declaration, self._started_at)
        self._report(connection)
        return orders

    def beat_if_late(self, connection: Connection) -> None:
        """Stand in for a keeper that has no connection or is held up: whoever claims must be seen to live."""
        if time.monotonic() - self._beat_at > 2 * self.beat_every and self.may_vouch():
            self.beat(connection)

    def trouble(self) -> Trouble | None:
        member = self._member
        if error := self.stall or member.error:
            return Trouble(member.queue, self.id, False, error)
        if error := self.keeper_error:
            return Trouble(member.queue, self.id, True, error)
        return None

    def _report(self, connection: Connection) -> None:
        try:
            self._app.peers.report(connection, self._app.timings.heartbeat)
        except MainlineError:
            # A report that is refused, or finds no room on the disk, must not become the trouble.
            if not connection.reusable:
                raise

    def disconnect(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None
