"""One heartbeat for all of a process's groups, and the orders that come back for each."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from math import inf

from mainline_jobs.errors import MainlineError
from mainline_jobs.model import Timings
from mainline_jobs.sending.messages import clock
from mainline_jobs.store import Connection, catalog, workers
from mainline_jobs.store.workers import Orders, Trouble, Vitals
from mainline_jobs.worker.membership import Member, Members


@dataclass
class Contact:
    """How long the process has been in touch with the database. Times are by `time.monotonic`."""

    me: str = ""  # A group whose heartbeat was recorded last time.
    beaten_at: float = -inf  # When the last heartbeat that was answered was sent,
    connected_at: float = inf  # and when its connection was opened.
    silent_until: float = -inf  # When its own heartbeats last resumed. Infinite while they have stopped.

    def connected_since(self, connection: Connection) -> float:
        """A pooled connection may be new. If it overlaps the heartbeat's, no outage came between the two."""
        overlaps = connection.opened_at <= self.beaten_at
        return min(connection.opened_at, self.connected_at) if overlaps else connection.opened_at

    def seconds_in_touch(self, connection: Connection) -> float:
        return max(time.monotonic() - max(self.connected_since(connection), self.silent_until), 0.0)


class Heartbeat:
    """`sessions` gives the process's sessions, and `troubles` what is wrong with its groups."""

    def __init__(
        self,
        timings: Timings,
        members: Members,
        *,
        sessions: Callable[[], list[int]],
        troubles: Callable[[], list[Trouble]],
        on_orders: Callable[[Orders], None],
    ) -> None:
        self._timings = timings
        self._members = members
        self._sessions = sessions
        self._troubles = troubles
        self._on_orders = on_orders
        self._every = timings.heartbeat.total_seconds()
        self._ran_at = time.monotonic()
        self._databases_time = 0.0
        self._token = secrets.token_hex(4)
        self._has_reported = False
        self.contact = Contact()

    def run(self, connection: Connection) -> float:
        """Beat for every group that has entered and not stalled. Returns the seconds until the next."""
        began, contact = time.monotonic(), self.contact
        entered = [one for one in self._members() if one.membership.epoch]
        try:
            if alive := [one for one in entered if one.membership.may_vouch()]:
                self.send(connection, alive)
            elif entered:
                contact.silent_until = inf
        except Exception:
            contact.silent_until = inf
            raise
        self._ran_at = began
        self._report(connection)
        return self._every

    def run_if_late(self, connection: Connection) -> float:
        """Stand in for a listener that has no connection or is held up: who claims must be seen to live."""
        if (wait := self._ran_at + 2 * self._every - time.monotonic()) > 0:
            return wait
        self.run(connection)
        return 2 * self._every

    def send(self, connection: Connection, members: Sequence[Member]) -> Orders:
        """Beat for these groups, and have each obey the answer."""
        # The reply names jobs. By the time it comes, one may be held again, for the run that compensates.
        held = [list(one.held.values()) for one in members]
        began = time.monotonic()
        orders = workers.beat(
            connection,
            [_vitals(one, busy=bool(claims)) for one, claims in zip(members, held, strict=True)],
            sessions=self._sessions(),
            horizon=3 * self._timings.heartbeat,  # Past the next heartbeat, even if that is late.
        )
        cancelled, missed = set(orders["cancelled"]), set(orders["missed"])
        recorded = next((one.membership.id for one in members if one.membership.id not in missed), None)
        self._note_answer(connection, began, orders["now"], recorded)
        for one, claims in zip(members, held, strict=True):
            membership = one.membership
            ending = [claim for claim in claims if claim.row.id in cancelled] if cancelled else []
            one.obey(orders["budgets"].get(one.queue), ending)
            if membership.id in missed:
                one.request_trip()  # Which finds out whether it was taken for dead.
        for digest in orders["undeclared"]:
            self._declare(connection, members, digest)
        self._on_orders(orders)
        return orders

    def _note_answer(self, connection: Connection, began: float, now: float, recorded: str | None) -> None:
        """`now` is the database's. A gap in it is a pause or a clock step, which others may have met too."""
        contact, answered = self.contact, time.monotonic()
        gap = now - (self._databases_time or now)
        if contact.silent_until == inf or gap > self._timings.silent.total_seconds() / 2:
            contact.silent_until = answered
        self._databases_time = now
        contact.connected_at, contact.beaten_at = connection.opened_at, began
        contact.me = recorded or contact.me
        if answered - began < 0.5:
            clock.set(now)

    def _declare(self, connection: Connection, members: Sequence[Member], digest: str) -> None:
        for membership in (one.membership for one in members):
            if membership.declaration and membership.declaration.digest == digest and membership.started_at:
                catalog.declare(connection, membership.declaration, membership.started_at)
                return

    def _report(self, connection: Connection) -> None:
        """Record what is wrong with any of the groups, for `why` and `doctor`."""
        if (troubles := self._troubles()) or self._has_reported:
            self._has_reported = True
            good_for = timedelta(seconds=10) + 3 * self._timings.heartbeat
            try:
                workers.report(connection, self._token, troubles, good_for)
                self._has_reported = bool(troubles)
            except MainlineError:
                # A report that is refused, or finds no room on the disk, must not become the trouble.
                if not connection.reusable:
                    raise


def _vitals(one: Member, *, busy: bool) -> Vitals:
    membership, stuck = one.membership, one.membership.stuck if busy else 0
    return Vitals(membership.id, one.queue, membership.epoch, one.budget, stuck, one.stopping, busy)
