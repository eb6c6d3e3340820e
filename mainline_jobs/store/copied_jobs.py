"""Finding jobs that two shards both have, because one shard began as a copy of the other."""

from mainline_jobs.store.connection import Connection
from mainline_jobs.store.database import Database
from mainline_jobs.store.shards import IDENTITY

_SOME_WAITING_JOBS = """
    (SELECT message_id, sent_at::text FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL LIMIT 500)
    UNION ALL
    (SELECT message_id, sent_at::text FROM dramatiq.queue WHERE hold = 'time' LIMIT 500)
"""
# An app may send one message to two shards, but only a copy has the same time of sending too.
_SAME_JOBS = """
    SELECT message_id::text FROM dramatiq.queue
    WHERE message_id = ANY (%(ids)s::uuid[])
        AND sent_at = (%(times)s::timestamptz[])[array_position(%(ids)s::uuid[], message_id)]
    LIMIT 1
"""


def find_one(home: Database, other: Database) -> str | None:
    """Return the id of a job that waits in `home` and is also in `other`. Only a sample is checked."""
    if not (waiting := home.query(_SOME_WAITING_JOBS)):
        return None
    ids, times = map(list, zip(*waiting, strict=True))
    identity = home.query(IDENTITY)

    def find(connection: Connection) -> str | None:
        if connection.query(IDENTITY, timeout=1) == identity:
            return None  # Two shards may name one database, as in development.
        found = connection.query(_SAME_JOBS, {"ids": ids, "times": times}, timeout=1)
        return str(found[0][0]) if found else None

    return other.borrow(find, wait=0)
