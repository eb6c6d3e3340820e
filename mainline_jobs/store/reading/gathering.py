"""The jobs that are scheduled only because more sends may come: debounced ones, and batches with room."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

# Spelt so that the index of unstarted keys serves it.
_OPEN = "unique_key IS NOT NULL AND started_at IS NULL"


@dataclass(frozen=True)
class Gathering:
    """How long a debounced job or a batch will go on taking sends."""

    due_by: datetime | None  # For a debounced job, the latest that it runs.
    batch_size: int | None
    items: int  # How many wait for the batch, counted no further than its size.
    due: datetime  # For a batch, when its oldest item is due.


def of_job(database: Database, id: str) -> Gathering | None:
    sql = f"""
        SELECT due_by, batch_size, coalesce(batch.items, 0), least(batch.due, run_at)
        FROM dramatiq.queue AS job, LATERAL (
            SELECT sum(items)::integer AS items, min(run_at) AS due FROM (
                SELECT items, run_at FROM dramatiq.queue
                WHERE kind = job.kind AND unique_key = job.unique_key AND started_at IS NULL
                ORDER BY sent_at LIMIT coalesce(job.batch_size, 0)
            ) AS oldest
        ) AS batch
        WHERE message_id = %(id)s AND {_OPEN} AND num_nonnulls(due_by, batch_size) > 0
    """
    return next(iter(read(database, Gathering, sql, id=id)), None)


def counts(database: Database, queues: Sequence[str]) -> dict[str, dict[str, int]]:
    """How many of each queue's scheduled jobs wait for a 'batch' or a 'debounce'."""
    sql = f"""
        SELECT queue_name, CASE WHEN batch_size IS NULL THEN 'debounce' ELSE 'batch' END, count(*)
        FROM dramatiq.queue
        WHERE {_OPEN} AND num_nonnulls(due_by, batch_size) > 0 AND queue_name = ANY (%(queues)s)
            AND hold = 'time' AND run_at > now()
        GROUP BY 1, 2 ORDER BY 1, 2
    """
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for queue, what, jobs in read(database, lambda *row: row, sql, queues=list(queues)) if queues else ():
        found[queue][what] = jobs
    return found
