"""A job's steps, for the test sandbox."""

from mainline_jobs.store.connection import Row
from mainline_jobs.store.database import Database


def of_job(database: Database, id: str) -> list[Row]:
    """A job's steps in order. One that has failed and will be tried again has no row but its failures."""
    return database.query(
        """
        SELECT name, occurrence, coalesce(sort, 'run'),
            coalesce(ending, CASE WHEN sort IS NULL THEN 'retrying' ELSE 'waiting' END),
            value::text, coalesce(types, '{}')
        FROM (
            SELECT *, sort = 'run' AS runs FROM dramatiq.step
            WHERE job = %(id)s AND sort NOT IN ('backoff', 'timer', 'cancel')
        ) AS step FULL JOIN (
            SELECT name, occurrence, true AS runs, array_agg(error_type ORDER BY claim, number) AS types
            FROM dramatiq.step_failure WHERE job = %(id)s GROUP BY name, occurrence
        ) AS failure USING (name, occurrence, runs)
        ORDER BY sort IS NULL, began NULLS FIRST, started_at, name, occurrence
        """,
        {"id": id},
    )
