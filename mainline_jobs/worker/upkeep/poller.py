"""One statement that asks, for all of a process's queues, which of them need a round trip.

Notifications only make a job start sooner. This is what guarantees that it starts.

So whatever work a trip can find, the poll must find too.
"""

import time

from mainline_jobs.model import Timings
from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.membership import Members

# Checking one queue takes at most this share of the time.
_SHARE = 0.01


class Poller:
    def __init__(self, timings: Timings, members: Members) -> None:
        self._poll = timings.poll
        self._members = members
        # While vacuum is held off, a check steps over all of its queue's dead rows. Such a queue is left out
        # until this time, and gets a trip at each poll instead, since a trip knows where it last looked.
        self._left_out_until: dict[str, float] = {}

    def run(self, connection: Connection) -> float:
        # A group that has yet to enter has a trip coming.
        members, now = [one for one in self._members() if one.membership.epoch], time.monotonic()
        left_out = self._left_out_until = {q: at for q, at in self._left_out_until.items() if at > now}
        idle = set()
        try:
            queues = {one.queue for one in members} - left_out.keys()
            # A job that comes due before the next poll needs a trip now, which sets a timer for it.
            found = workers.poll(connection, queues, horizon=1.5 * self._poll) if queues else {}
            left_out |= {queue: now + seconds / _SHARE for queue, seconds in found.items()}
            idle = queues - found.keys()
        finally:
            # If the poll failed, each group finds out for itself.
            for one in members:
                one.note_idle() if one.queue in idle else one.request_trip()
        # Behind a pooler no notification comes.
        return self._poll.total_seconds() / (1 if connection.session else 2)
