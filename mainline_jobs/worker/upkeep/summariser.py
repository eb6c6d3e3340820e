"""The duty that keeps the summaries of waits and thread time up to date. Its work is in summaries.sql."""

from dataclasses import dataclass

from mainline_jobs.model import Timings
from mainline_jobs.store import Connection, workers
from mainline_jobs.worker.upkeep.heartbeat import Contact

_EVERY = 5.0  # In seconds. Readers compute any summaries that are not stored yet, so there must be few.


@dataclass
class Summariser:
    contact: Contact
    timings: Timings

    def run(self, connection: Connection) -> float:
        # After an outage, the outcomes that workers have kept must be stored before their time is summarised.
        if self.contact.seconds_in_touch(connection) < self.timings.stale.total_seconds():
            return _EVERY
        return 0.0 if workers.summarise(connection) else _EVERY
