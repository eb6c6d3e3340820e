"""Reading what a job returned, or why it never will."""

from typing import NamedTuple

from mainline_jobs.model import Failure
from mainline_jobs.store.database import Database


class Returned(NamedTuple):
    kind: str
    text: str


def read(database: Database, id: str) -> Returned | Failure | None:
    """Return the job's result, its failure if it is dead or cancelled, or None if it has neither."""
    rows = database.query(
        """
        SELECT CASE WHEN coalesce(result_ttl > now(), true) THEN result::text END,
            kind, state = 'rejected', cancelled, last.error_type, last.error
        FROM dramatiq.queue AS job
        LEFT JOIN LATERAL (
            SELECT error_type, error FROM dramatiq.attempt
            WHERE message_id = job.message_id ORDER BY claim DESC LIMIT 1
        ) AS last ON true
        WHERE message_id = coalesce(
            (SELECT message_id FROM dramatiq.queue WHERE message_id = %(id)s),
            -- A send that matched a waiting job's unique key stands for that job.
            (SELECT job FROM dramatiq.duplicate WHERE message_id = %(id)s)
        )
        """,
        {"id": id},
    )
    for result, kind, rejected, cancelled, error_type, error in rows:
        if not rejected:
            return None if result is None else Returned(kind, result)
        return Failure("Cancelled", "The job was cancelled.") if cancelled else Failure(error_type, error)
    return None


def write(database: Database, id: str, result: str, ttl: float) -> None:
    database.query("SELECT dramatiq.store_results(ARRAY[%s::uuid], %s, %s)", (id, result, ttl))
