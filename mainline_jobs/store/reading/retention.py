"""The queues' own settings for how long finished jobs are kept."""

from datetime import timedelta

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read


def kept_for(database: Database, state: str) -> dict[str, timedelta]:
    """How long each queue keeps its jobs in this state. It leaves out those that go by the default."""
    column = "keep_dead" if state == "dead" else "CASE WHEN NOT or_default THEN keep END"
    sql = f"SELECT queue_name, {column} FROM dramatiq.retention WHERE {column} IS NOT NULL"
    return dict(read(database, lambda queue, span: (queue, span), sql))
