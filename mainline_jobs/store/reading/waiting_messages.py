"""The messages of waiting jobs and stored schedules, a few at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from mainline_jobs.store.database import Database

_IDS = 50_000
_MESSAGES = 200  # Each may be a megabyte.


class StoredMessage(NamedTuple):
    owner: str  # A job's id, or a schedule's name.
    kind: str
    text: str


def of_jobs(database: Database) -> Iterator[StoredMessage]:
    """Yield the waiting jobs' messages.

    It uses no long transaction, so it skips a job that starts meanwhile.
    """
    # No index has the waiting jobs in the order of their ids, so sort once for many batches.
    find = f"""
        SELECT id::text FROM (
            SELECT message_id FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL
            UNION ALL
            SELECT message_id FROM dramatiq.queue WHERE hold IS NOT NULL
            OFFSET 0
        ) AS job (id)
        WHERE %(after)s::uuid IS NULL OR id > %(after)s::uuid ORDER BY job.id LIMIT {_IDS}
    """
    read = """
        SELECT message_id::text, kind, message::text FROM dramatiq.queue
        WHERE message_id = ANY (%s::uuid[]) AND state::text = 'queued' ORDER BY message_id
    """
    after = None
    while True:
        ids = [id for (id,) in database.query(find, {"after": after}, timeout=300)]
        for start in range(0, len(ids), _MESSAGES):
            yield from map(StoredMessage._make, database.query(read, [ids[start : start + _MESSAGES]]))
        if len(ids) < _IDS:
            return
        after = ids[-1]


def of_schedules(database: Database) -> Iterator[StoredMessage]:
    sql = "SELECT name, kind, message FROM dramatiq.stored_schedule WHERE name > %s ORDER BY name LIMIT %s"
    after = ""
    while rows := database.query(sql, (after, _MESSAGES)):
        yield from map(StoredMessage._make, rows)
        after = rows[-1][0]
