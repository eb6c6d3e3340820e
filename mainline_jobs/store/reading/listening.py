"""Which of a job's waits a signal would answer now."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read_one


@dataclass(frozen=True)
class Listening:
    signals_sent: int
    waits_begun: int
    # For each signal that an open wait would take, its name and when that wait began. Earliest first.
    names: Sequence[str]
    began: Sequence[datetime]


def read_listening(database: Database, id: str) -> Listening:
    sql = """
        WITH wait AS (
            SELECT started_at, CASE sort WHEN 'wait_for' THEN ARRAY[name] ELSE signals END AS names,
                ending IS NULL AND claim <> 0 AND coalesce(due_at > now(), true)
                    AND NOT EXISTS (SELECT FROM dramatiq.next_signal(step)) AS is_open
            FROM dramatiq.step WHERE job = %(id)s AND sort IN ('wait_for', 'wait_for_any')
        )
        SELECT (SELECT count(*) FROM dramatiq.signal WHERE job = %(id)s), (SELECT count(*) FROM wait),
            coalesce(array_agg(name ORDER BY started_at, place, name), '{}'),
            coalesce(array_agg(started_at ORDER BY started_at, place, name), '{}')
        FROM wait, unnest(names) WITH ORDINALITY AS wanted (name, place) WHERE is_open
    """
    return read_one(database, Listening, sql, id=id)
