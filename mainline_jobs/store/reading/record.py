"""One job and its attempts, in one statement that a caller's own connection can run."""

import json
from typing import NamedTuple

from mainline_jobs.model import Failure
from mainline_jobs.store.callers import Query


class RecordedRun(NamedTuple):
    worker: str
    started_at: float
    failure: Failure | None


class JobRecord(NamedTuple):
    """Times are epoch seconds."""

    id: str
    kind: str
    state: str
    priority: int
    attempt: int
    sent_at: float
    changed_at: float
    message: str
    result: str | None
    runs: list[RecordedRun]  # Oldest first, including the run under way, but not snoozed or interrupted ones.


def read_record(query: Query, id: str) -> JobRecord | None:
    rows = query(
        """
        SELECT id::text, kind, state, priority, attempt, date_part('epoch', sent_at),
            date_part('epoch', changed_at), message::text, result::text, (
                SELECT json_agg(json_build_array(
                    coalesce(worker, ''), date_part('epoch', started_at), error_type, error, traceback
                ) ORDER BY started_at)::text
                FROM (
                    SELECT worker, coalesce(started_at, ended_at) AS started_at, error_type, error, traceback
                    FROM dramatiq.history
                    WHERE history.id = job.id AND ending NOT IN ('snoozed', 'interrupted')
                    UNION ALL
                    SELECT job.worker, job.started_at, NULL, NULL, NULL WHERE job.state = 'running'
                ) AS run
            )
        FROM dramatiq.job WHERE id = %s::text::uuid
        """,
        [id],
    )
    for *columns, text in rows:
        runs = [
            RecordedRun(worker, started_at, error_type and Failure(error_type, error or "", trace or ""))
            for worker, started_at, error_type, error, trace in json.loads(text or "[]")
        ]
        return JobRecord._make([*columns, runs])
    return None
