"""A group's row in the table of workers, and the interface that the process's shared threads use.

The row has an epoch, which every round trip must match. After a failed round trip, the group enters again
with a higher epoch. That shuts out the failed trip if it is still under way, and gives back its claims if
only the reply was lost.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Protocol

from mainline_jobs.execution.claim import Claim
from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.worker.app import App


class Membership:
    def __init__(self, app: App, queue: str, max_budget: int | None = None) -> None:
        self._app = app
        self.identity = workers.Identity(queue, max_budget=max_budget)
        self.id = self.identity.id
        self.epoch = 0  # It stays 0 until the group has entered.
        self.declaration: catalog.Declaration | None = None
        self.started_at: datetime | None = None  # By the database's clock.
        self.created_at = time.monotonic()
        # Asked before each heartbeat. A group that has stalled gets none, so that its jobs are rescued.
        self.should_beat: Callable[[], bool] = lambda: True
        self.stall: str | None = None  # Why the group has stalled, if it has.
        self.stuck = 0  # How many of its jobs are stuck.

    def enter(self, connection: Connection, budget: int, held: Iterable[tuple[str, int]]) -> None:
        """Register the group under a new epoch.

        `held` has the claims that the group knows of. Any others were lost with a reply, and go back to the
        queue.
        """
        app = self._app
        queue, declaration = self.identity.queue, app.declarations.current()
        # Keep the first time, so that entering again does not make this deploy look newer.
        self.started_at = self.started_at or catalog.now(connection)
        self.epoch = workers.enter(
            connection,
            replace(self.identity, metrics_address=app.metrics_address),
            epoch=self.epoch,
            budget=budget,
            routes=dict.fromkeys(declaration.kinds_by_queue[queue], queue),
            held=held,
            started_at=self.started_at,
            declaration=declaration.digest,
            timings=app.timings,
        )
        self.declaration = declaration


class Member(Protocol):
    """A group, as the heartbeat, the poll and the listener see it. Any thread may call these."""

    queue: str
    membership: Membership
    budget: int
    owned: dict[int, Claim]
    stopping: bool
    error: str | None

    def obey(self, budget: int | None, cancelled: Iterable[Claim]) -> None: ...

    def wake(self) -> None:
        """A job has been sent, and more may follow without a notification."""

    def request_trip(self) -> None: ...

    def start_over(self) -> None:
        """Old jobs may be ready again, so the next trip must look at everything."""

    def note_idle(self) -> None:
        """The database has answered that the queue needs no trip."""


# A process's groups. It returns a new list each time, since groups come and go on other threads.
Members = Callable[[], list[Member]]
