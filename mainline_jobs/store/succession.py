"""What a worker's successor reads and writes about it. Groups are named by their ids."""

from collections.abc import Mapping
from typing import NamedTuple

from mainline_jobs.store.connection import Connection


class HeldJob(NamedTuple):
    queue: str
    kind: str
    age: float  # Seconds since its claim.
    message: str


def held_by(connection: Connection, groups: Mapping[str, str]) -> list[HeldJob]:
    """`groups` has each queue's group."""
    rows = connection.query(
        """
        SELECT queue_name, kind, date_part('epoch', now() - coalesce(started_at, mtime)), message::text
        FROM dramatiq.queue WHERE state = 'consumed' AND queue_name = ANY (%s) AND worker = ANY (%s)
        """,
        (list(groups), list(groups.values())),
    )
    return [HeldJob(*row) for row in rows]


def vouch(connection: Connection, groups: list[str]) -> None:
    """Beat for a process that is known to be alive, and will claim no more. It may hold its row's lock."""
    connection.query(
        """
        UPDATE dramatiq.worker SET heartbeat_at = clock_timestamp(), stopping = true
        WHERE id IN (SELECT id FROM dramatiq.worker WHERE id = ANY (%s) FOR NO KEY UPDATE SKIP LOCKED)
        """,
        [groups],
    )


def record_end(connection: Connection, groups: list[str], crashed: bool) -> None:
    """Mark a process as gone, so that its jobs are rescued without the wait that a doubt calls for.

    One that was draining for its successor has said that it is stopping, which would excuse its crash.
    """
    connection.query(
        """
        UPDATE dramatiq.worker SET stopping = NOT %s, last_outcomes = coalesce(last_outcomes, '[]')
        WHERE id = ANY (%s)
        """,
        (crashed, groups),
    )
