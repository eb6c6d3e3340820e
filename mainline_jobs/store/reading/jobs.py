"""Reading single jobs, with their parents and children.

A message is only ever read as text, because reading any of its fields fails if it holds a NUL.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one
from mainline_jobs.store.reading.step_waits import AWAITED_EVENTS, AWAITED_SIGNALS

_MOST_ANCESTORS = 50_000
_POSTPONED = "dramatiq.postponed, json_to_recordset(jobs) AS job (id uuid, kind text, queue text)"
_COLUMNS = """
    id::text, kind, queue, state, hold::text, priority, attempt, crashes, cancelled, worker, unique_key,
    concurrency_key, sent_at, run_at, ready_at, started_at, changed_at, tenant
"""
# For a row of dramatiq.queue, its job's latest error, unless the job has since got as far as a wait.
LATEST_ERROR = """(
    SELECT error_type, error FROM dramatiq.attempt
    WHERE message_id = queue.message_id AND queue.state <> 'done'
        AND (error_type IS NOT NULL OR ending = 'snoozed')
    ORDER BY claim DESC LIMIT 1
)"""
# The parents and children that users see. The jobs that a step.call sends count as the caller's children,
# although in `dependency` they are its parents.
_FAMILY = """(
    SELECT child, parent, status FROM dramatiq.dependency WHERE NOT called
    UNION ALL SELECT child, job, 'wait' FROM dramatiq.called
) AS family"""


@dataclass(frozen=True)
class JobRow:
    id: str
    kind: str
    queue: str
    state: str
    hold: str | None
    priority: int
    attempt: int
    crashes: int
    cancelled: bool
    worker: str | None
    unique_key: str | None
    concurrency_key: str | None
    sent_at: datetime
    run_at: datetime
    ready_at: datetime
    started_at: datetime | None
    changed_at: datetime
    tenant: str | None


@dataclass(frozen=True)
class JobPreview:
    """What a list shows of a job beside its row."""

    id: str
    message: str | None  # None if it is large.
    error_type: str | None
    error: str | None
    signals: Sequence[str] | None  # The signals that it waits for.
    events: Sequence[str] | None
    cancelling: bool


@dataclass(frozen=True)
class Stored:
    message: str | None
    result: str | None


@dataclass(frozen=True)
class AttemptRow:
    attempt: int
    queue: str
    worker: str | None
    ready_at: datetime | None
    started_at: datetime | None
    ended_at: datetime
    ending: str
    error_type: str | None
    error: str | None
    traceback: str | None


@dataclass(frozen=True)
class Relative:
    """A job's parent or child. With no row of its own, it is 'unsent' or 'postponed', or was 'done'."""

    of: str
    id: str
    kind: str | None
    state: str


@dataclass(frozen=True)
class Postponed:
    """A job that a worker is still trying to send, such as a pipeline's next step."""

    id: str
    kind: str
    queue: str
    sent_from: str
    age: float


def postponed(database: Database, id: str) -> Postponed | None:
    sql = f"""
        SELECT job.id::text, kind, queue, queue_name, date_part('epoch', now() - first_tried)
        FROM {_POSTPONED} WHERE job.id = %(id)s
    """
    return next(iter(read(database, Postponed, sql, id=id)), None)


def was_done(database: Database, id: str) -> bool:
    sql = f"SELECT fate = 'done' FROM {_standing_for('%(id)s::uuid')}"
    return read_one(database, bool, sql, id=id)


def _standing_for(id: str) -> str:
    """Return a SQL subquery, `known`, with the `job_id` that a message stands for and that job's `fate`.

    `job_id` differs from the message's id if the send was merged into another job.
    """
    return f"""
        LATERAL (
            SELECT CASE fate WHEN 'matched' THEN same_as ELSE {id} END AS job_id,
                coalesce((SELECT fate FROM dramatiq.fate(own.same_as) WHERE own.fate = 'matched'), fate)
                    AS fate
            FROM (SELECT * FROM dramatiq.fate({id}) OFFSET 0) AS own OFFSET 0
        ) AS known
    """


# What has become of a parent, given `known` and its row.
_PARENT_STATE = f"""
    CASE
        WHEN state IS NOT NULL THEN state
        WHEN fate = 'done' THEN 'done'
        WHEN job_id IN (SELECT job.id FROM {_POSTPONED}) THEN 'postponed'
        ELSE 'unsent'
    END
"""
_PARENT_ROW = (
    "LEFT JOIN LATERAL (SELECT kind, state FROM dramatiq.job WHERE id = job_id LIMIT 1) AS stored ON true"
)


def by_id(database: Database, ids: Sequence[str]) -> list[JobRow]:
    """Return these jobs. The id of a send that was merged gives the job that it was merged into."""
    sql = f"""
        SELECT {_COLUMNS} FROM dramatiq.job WHERE id = ANY (ARRAY(
            SELECT CASE WHEN EXISTS (SELECT FROM dramatiq.queue WHERE message_id = wanted) THEN wanted
                ELSE (SELECT job FROM dramatiq.duplicate WHERE message_id = wanted) END
            FROM unnest(%(ids)s::uuid[]) AS wanted
        ))
    """
    return read(database, JobRow, sql, ids=list(ids))


def glimpses(database: Database, ids: Sequence[str]) -> list[JobPreview]:
    sql = f"""
        SELECT message_id::text, CASE WHEN pg_column_size(message) < 20000 THEN message::text END,
            failed.error_type, error, signals, events, cancelling AND state::text IN ('queued', 'consumed')
        FROM (
            SELECT *, {AWAITED_SIGNALS} AS signals, {AWAITED_EVENTS} AS events FROM dramatiq.queue
        ) AS queue LEFT JOIN LATERAL {LATEST_ERROR} AS failed ON true
        WHERE message_id = ANY (%(ids)s::uuid[])
    """
    return read(database, JobPreview, sql, ids=list(ids))


def contents(database: Database, id: str) -> Stored:
    sql = "SELECT message::text, result::text FROM dramatiq.queue WHERE message_id = %(id)s"
    return next(iter(read(database, Stored, sql, id=id)), Stored(None, None))


def attempts(database: Database, id: str) -> list[AttemptRow]:
    """A wait in a step is stored as a snooze. Here its ending is 'suspended'."""
    sql = """
        SELECT attempt, queue, worker, ready_at, started_at, ended_at,
            CASE WHEN ending = 'snoozed' AND EXISTS (
                SELECT FROM dramatiq.step
                WHERE job = %(id)s AND sort <> 'run' AND step.started_at <= history.ended_at
                    AND (step.ending IS NULL OR history.ended_at < step.ended_at)
            ) THEN 'suspended' ELSE ending END,
            error_type, error, traceback
        FROM dramatiq.history WHERE id = %(id)s ORDER BY ended_at
    """
    return read(database, AttemptRow, sql, id=id)


def parents(database: Database, ids: Sequence[str], limit: int) -> list[Relative]:
    """Return these jobs' parents. Those that will not finish by themselves come first."""
    sql = f"""
        SELECT * FROM (
            SELECT child::text, job_id::text AS parent, kind,
                CASE WHEN status = 'met' THEN 'done' ELSE {_PARENT_STATE} END AS state
            FROM {_FAMILY} CROSS JOIN {_standing_for("parent")} {_PARENT_ROW}
            WHERE child = ANY (%(ids)s::uuid[])
        ) AS edge
        ORDER BY state NOT IN ('dead', 'cancelled', 'unsent'), state = 'done', kind, parent LIMIT %(limit)s
    """
    return read(database, Relative, sql, ids=list(ids), limit=limit)


def unmet_parents(database: Database, id: str) -> int:
    sql = "SELECT count(*) FROM dramatiq.dependency WHERE child = %(id)s AND status <> 'met'"
    return read_one(database, int, sql, id=id)


def stalled_ancestors(database: Database, id: str, limit: int) -> list[Relative]:
    """The jobs that a blocked job waits for, however far back, and that will not finish by themselves."""
    sql = f"""
        -- UNION, since paths meet, and jobs can be sent to wait for each other.
        WITH RECURSIVE ancestor (job_id, fate) AS (
            SELECT %(id)s::uuid, 'unfinished'
            UNION
            SELECT edge.* FROM ancestor CROSS JOIN LATERAL (
                SELECT known.job_id, known.fate
                FROM dramatiq.dependency CROSS JOIN {_standing_for("parent")}
                WHERE child = ancestor.job_id AND status <> 'met' OFFSET 0
            ) AS edge
        )
        SELECT * FROM (
            SELECT %(id)s, job_id::text, kind, {_PARENT_STATE} AS state
            FROM (SELECT * FROM ancestor OFFSET 1 LIMIT {_MOST_ANCESTORS}) AS reached {_PARENT_ROW}
        ) AS found
        WHERE state IN ('dead', 'cancelled', 'unsent')
        LIMIT %(limit)s
    """
    return read(database, Relative, sql, id=id, limit=limit)


def failed_calls(database: Database, id: str, limit: int) -> list[Relative]:
    """Return the dead and cancelled jobs of the failed calls that this job has not yet continued past."""
    sql = """
        SELECT job::text, child::text, called.kind, state
        FROM dramatiq.step JOIN dramatiq.called USING (job, name, occurrence),
            LATERAL (SELECT state FROM dramatiq.job WHERE id = child OFFSET 0) AS now
        WHERE job = %(id)s AND sort = 'call' AND step.ending = 'failed' AND step.position IS NULL
            -- Schema version 2 stored no order, so a later step is the sign that the job has gone on.
            AND (began IS NOT NULL OR started_at = (
                SELECT max(started_at) FROM dramatiq.step WHERE job = %(id)s
            ))
            AND called.ending <> 'done' AND state IN ('dead', 'cancelled')
        ORDER BY began, called.position LIMIT %(limit)s
    """
    return read(database, Relative, sql, id=id, limit=limit)


def children(database: Database, ids: Sequence[str], limit: int) -> list[Relative]:
    sql = f"""
        SELECT parent::text, child::text, kind, state
        FROM (SELECT * FROM {_FAMILY} WHERE parent = ANY (%(ids)s::uuid[]) LIMIT %(limit)s) AS edge
        JOIN dramatiq.job ON id = child ORDER BY kind, sent_at, child
    """
    return read(database, Relative, sql, ids=list(ids), limit=limit)


def key_holder(database: Database, job: JobRow) -> JobRow | None:
    """The job that has this one's concurrency key, or else the first that will get it before this one."""
    sql = f"""
        SELECT {_COLUMNS} FROM dramatiq.job WHERE id = (SELECT coalesce(
            (SELECT id FROM dramatiq.key_turns(%(kind)s, %(concurrency_key)s, parked => false) LIMIT 1),
            (
                SELECT id FROM dramatiq.key_waiters(%(kind)s, %(concurrency_key)s)
                WHERE queue_name = %(queue)s AND priority = %(priority)s AND tenant = coalesce(%(tenant)s, '')
                    AND run_at < %(run_at)s
                ORDER BY run_at LIMIT 1
            ),
            (
                SELECT id FROM dramatiq.key_waiters(%(kind)s, %(concurrency_key)s)
                WHERE %(hold)s = 'key' AND NOT parked LIMIT 1
            )
        )) AND id <> %(id)s
    """
    return next(iter(read(database, JobRow, sql, **vars(job))), None)
