"""One heartbeat for all of a process's groups, and acting on the database's reply.

The reply has operators' budgets and cancellations, and says when schedules are due. A stalled group is left
out of the heartbeat, so that only that group's jobs are rescued.
"""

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
from mainline_jobs.store.workers import GroupHeartbeat, HeartbeatReply, Trouble
from mainline_jobs.worker.membership import Member, Members


@dataclass
class Contact:
    """How long the process has been in touch with the database. Times are by `time.monotonic`."""

    me: str = ""  # A group whose heartbeat was recorded last time.
    beaten_at: float = -inf  # When the last successful heartbeat was sent.
    connected_at: float = inf  # When that heartbeat's connection was opened.
    silent_until: float = -inf  # When its own heartbeats last resumed. Infinite while they have stopped.

    def connected_since(self, connection: Connection) -> float:
        """Return since when the process has been connected without a break.

        `connection` may be new. If it was open during the last heartbeat, the heartbeat's older connection
        counts too.
        """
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
        on_reply: Callable[[HeartbeatReply], None],
    ) -> None:
        self._timings = timings
        self._members = members
        self._sessions = sessions
        self._troubles = troubles
        self._on_reply = on_reply
        self._every = timings.heartbeat.total_seconds()
        self._ran_at = time.monotonic()
        self._database_time = 0.0
        self._token = secrets.token_hex(4)
        self._has_reported = False
        self.contact = Contact()

    def run(self, connection: Connection) -> float:
        """Beat for every group that has entered and not stalled. Returns the seconds until the next."""
        began, contact = time.monotonic(), self.contact
        entered = [one for one in self._members() if one.membership.epoch]
        try:
            if alive := [one for one in entered if one.membership.should_beat()]:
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
        """Send the heartbeat if the listener is late, so that a working group never looks dead."""
        if (wait := self._ran_at + 2 * self._every - time.monotonic()) > 0:
            return wait
        self.run(connection)
        return 2 * self._every

    def send(self, connection: Connection, members: Sequence[Member]) -> HeartbeatReply:
        """Send a heartbeat for these groups, and apply the reply to each."""
        # Note the claims first. The reply names cancelled jobs by id, and by then one may have been claimed
        # again to run its clean-up, which must not be interrupted.
        held = [list(one.owned.values()) for one in members]
        began = time.monotonic()
        reply = workers.beat(
            connection,
            [_vitals(one, busy=bool(claims)) for one, claims in zip(members, held, strict=True)],
            sessions=self._sessions(),
            horizon=3 * self._timings.heartbeat,  # This reaches past the next heartbeat, even a late one.
        )
        cancelled, missed = set(reply["cancelled"]), set(reply["missed"])
        recorded = next((one.membership.id for one in members if one.membership.id not in missed), None)
        self._note_answer(connection, began, reply["now"], recorded)
        for one, claims in zip(members, held, strict=True):
            membership = one.membership
            ending = [claim for claim in claims if claim.row.id in cancelled] if cancelled else []
            one.obey(reply["budgets"].get(one.queue), ending)
            if membership.id in missed:
                one.request_trip()  # The trip finds out whether the group was taken for dead.
        for digest in reply["undeclared"]:
            self._declare(connection, members, digest)
        self._on_reply(reply)
        return reply

    def _note_answer(self, connection: Connection, began: float, now: float, recorded: str | None) -> None:
        """Record a successful heartbeat. `now` is the database's time.

        A long gap in that time means a pause or a clock step, which other workers may have met too. So it
        counts as a break in contact.
        """
        contact, answered = self.contact, time.monotonic()
        gap = now - (self._database_time or now)
        if contact.silent_until == inf or gap > self._timings.silent.total_seconds() / 2:
            contact.silent_until = answered
        self._database_time = now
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
                # The report is only advice, so a failure to store it must not fail the heartbeat.
                if not connection.reusable:
                    raise


def _vitals(one: Member, *, busy: bool) -> GroupHeartbeat:
    membership, stuck = one.membership, one.membership.stuck if busy else 0
    return GroupHeartbeat(membership.id, one.queue, membership.epoch, one.budget, stuck, one.stopping, busy)
