"""The statements that a worker runs on behalf of the process that it replaces. Groups are named by id."""

from collections.abc import Mapping
from typing import NamedTuple

from mainline_jobs.store.connection import Connection


class ClaimedJob(NamedTuple):
    queue: str
    kind: str
    age: float  # Seconds since its claim.
    message: str


def claimed_by(connection: Connection, groups: Mapping[str, str]) -> list[ClaimedJob]:
    """Return the jobs that these groups have claimed. `groups` maps each queue to its group's id."""
    rows = connection.query(
        """
        SELECT queue_name, kind, date_part('epoch', now() - coalesce(started_at, mtime)), message::text
        FROM dramatiq.queue WHERE state = 'consumed' AND queue_name = ANY (%s) AND worker = ANY (%s)
        """,
        (list(groups), list(groups.values())),
    )
    return [ClaimedJob(*row) for row in rows]


def beat_for(connection: Connection, groups: list[str]) -> None:
    """Send a heartbeat for a process that is alive but silent, and mark it as stopping.

    Locked rows are skipped, since that process may have stopped in the middle of a round trip.
    """
    connection.query(
        """
        UPDATE dramatiq.worker SET heartbeat_at = clock_timestamp(), stopping = true
        WHERE id IN (SELECT id FROM dramatiq.worker WHERE id = ANY (%s) FOR NO KEY UPDATE SKIP LOCKED)
        """,
        [groups],
    )


def record_end(connection: Connection, groups: list[str], crashed: bool) -> None:
    """Record that a process has exited, so that its jobs are rescued without waiting for a timeout.

    A crash clears `stopping`. A process that was draining has set that, and its jobs would otherwise not be
    charged the crash.
    """
    connection.query(
        """
        UPDATE dramatiq.worker SET stopping = NOT %s, last_outcomes = coalesce(last_outcomes, '[]')
        WHERE id = ANY (%s)
        """,
        (crashed, groups),
    )
