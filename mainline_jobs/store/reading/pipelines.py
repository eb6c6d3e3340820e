"""Finding the job whose message holds a later message of its pipeline, which has no row until it is sent."""

from collections.abc import Sequence
from dataclasses import dataclass

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

# No index leads from a later message to its pipeline, so these bound the search. An id starts with its time,
# and a pipeline's messages are nearly always made together, so their ids are neighbours.
_NEIGHBOURS, _MOST_FAILED, _MOST_FOUND = 500, 5000, 100


@dataclass(frozen=True)
class Mention:
    """An unfinished job whose message has the id of another in it."""

    id: str
    kind: str
    state: str
    message: str


def mentions(database: Database, ids: Sequence[str]) -> list[Mention]:
    sql = f"""
        WITH candidate AS MATERIALIZED (
            SELECT message_id FROM unnest(%(ids)s::uuid[]) AS wanted, LATERAL (
                (
                    SELECT message_id FROM dramatiq.queue WHERE message_id < wanted
                    ORDER BY message_id DESC LIMIT {_NEIGHBOURS}
                ) UNION ALL (
                    SELECT message_id FROM dramatiq.queue WHERE message_id > wanted
                    ORDER BY message_id LIMIT {_NEIGHBOURS}
                )
            ) AS neighbour
            UNION (SELECT message_id FROM dramatiq.queue WHERE state = 'rejected' LIMIT {_MOST_FAILED})
        )
        SELECT id::text, kind, state, message::text FROM candidate, LATERAL (
            SELECT id, kind, state, message FROM dramatiq.job
            WHERE id = message_id AND state <> 'done' OFFSET 0
        ) AS job
        WHERE strpos(message::text, 'pipe_target') > 0 AND message::text ~ %(pattern)s LIMIT {_MOST_FOUND}
    """
    return read(database, Mention, sql, ids=list(ids), pattern="|".join(ids))
