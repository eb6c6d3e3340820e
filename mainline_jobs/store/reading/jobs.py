"""Single jobs, and pages of them. A message is only ever read as text: a NUL in it would fail any field."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read

_COLUMNS = """
    id::text, kind, queue, state, hold::text, priority, attempt, crashes, cancelled, worker, unique_key,
    concurrency_key, sent_at, run_at, ready_at, started_at, changed_at
"""
# The states that each index holds.
_INDEXES = {
    "stored_state = 'done'": {"done"},
    "stored_state = 'consumed'": {"running"},
    "stored_state = 'rejected' AND NOT cancelled": {"dead"},
    "stored_state = 'rejected' AND cancelled": {"cancelled"},
    "stored_state = 'queued' AND hold IS NULL": {"ready"},
    "hold IS NOT NULL": {"ready", "scheduled", "retrying", "blocked"},
}
_MATCHES = """
    (%(queue)s IS NULL OR queue = %(queue)s) AND (%(kind)s IS NULL OR kind = %(kind)s)
    AND (%(error)s IS NULL OR error_type = %(error)s)
"""
_IN_STATE = "(%(state)s IS NULL OR state = %(state)s)"


@dataclass(frozen=True)
class Job:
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


@dataclass(frozen=True)
class Filter:
    state: str | None = None
    queue: str | None = None
    kind: str | None = None
    error: str | None = None  # The type of error that the job died of, or is waiting to retry after.


@dataclass(frozen=True)
class Glimpse:
    """What a list shows of a job beside its row."""

    id: str
    message: str | None  # None if it is large.
    error_type: str | None
    error: str | None


@dataclass(frozen=True)
class Stored:
    """The beginning of a message or a result, and the length of the whole."""

    text: str
    size: int


@dataclass(frozen=True)
class Attempt:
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
    """A job's parent or child. With no row of its own, it has no kind and is 'unsent' or was 'done'."""

    of: str
    id: str
    kind: str | None
    state: str


def by_id(database: Database, ids: Sequence[str]) -> list[Job]:
    """A send that matched a waiting job's unique key stands for that job."""
    sql = f"""
        SELECT {_COLUMNS} FROM dramatiq.job WHERE id = ANY (ARRAY(
            SELECT CASE WHEN EXISTS (SELECT FROM dramatiq.queue WHERE message_id = wanted) THEN wanted
                ELSE (SELECT job FROM dramatiq.duplicate WHERE message_id = wanted) END
            FROM unnest(%(ids)s::uuid[]) AS wanted
        ))
    """
    return read(database, Job, sql, ids=list(ids))


def _sources(wanted: Filter) -> list[str]:
    """The jobs that match, from each index that may hold some."""
    return [
        f"dramatiq.job WHERE {index} AND {_MATCHES} AND {_IN_STATE if len(states) > 1 else 'true'}"
        for index, states in _INDEXES.items()
        if wanted.state in states or (wanted.state is None and not (wanted.error and "done" in states))
    ]


def latest(database: Database, wanted: Filter, limit: int, before: tuple[datetime, str] | None) -> list[Job]:
    """The jobs that changed last, or last before a job's time and id."""
    branches = " UNION ALL ".join(
        f"""(
            SELECT id, changed_at FROM {source} AND (
                %(time)s IS NULL OR changed_at <= %(time)s AND (changed_at < %(time)s OR id < %(id)s::uuid)
            )
            ORDER BY changed_at DESC, id DESC LIMIT %(limit)s
        )"""
        for source in _sources(wanted)
    )
    sql = f"""
        SELECT {_COLUMNS} FROM dramatiq.job AS job
        WHERE id = ANY (ARRAY(
            SELECT id FROM ({branches}) AS found ORDER BY changed_at DESC, id DESC LIMIT %(limit)s
        ))
        ORDER BY changed_at DESC, job.id DESC
    """
    time, id = before or (None, None)
    return read(database, Job, sql, **vars(wanted), limit=limit, time=time, id=id)


def matching_ids(database: Database, wanted: Filter) -> list[str]:
    sql = " UNION ALL ".join(f"SELECT id::text FROM {source}" for source in _sources(wanted))
    return read(database, str, sql, **vars(wanted))


def glimpses(database: Database, ids: Sequence[str]) -> list[Glimpse]:
    sql = """
        SELECT message_id::text, CASE WHEN pg_column_size(message) < 4000 THEN message::text END,
            failed.error_type, left(error, 300)
        FROM dramatiq.queue AS job LEFT JOIN LATERAL (
            SELECT error_type, error FROM dramatiq.attempt
            WHERE message_id = job.message_id AND error_type IS NOT NULL AND job.state <> 'done'
            ORDER BY claim DESC LIMIT 1
        ) AS failed ON true
        WHERE message_id = ANY (%(ids)s::uuid[])
    """
    return read(database, Glimpse, sql, ids=list(ids))


def contents(database: Database, id: str, length: int) -> list[Stored | None]:
    """A job's message and its result, each cut to `length` characters."""
    sql = """
        SELECT left(body, %(length)s), length(body) FROM (VALUES (1), (2)) AS part (number)
        LEFT JOIN LATERAL (
            SELECT (CASE number WHEN 1 THEN message ELSE result END)::text AS body
            FROM dramatiq.queue WHERE message_id = %(id)s OFFSET 0
        ) AS job ON true
        ORDER BY number
    """
    return read(database, lambda text, size: Stored(text, size) if text else None, sql, id=id, length=length)


def attempts(database: Database, id: str) -> list[Attempt]:
    sql = """
        SELECT attempt, queue, worker, ready_at, started_at, ended_at, ending, error_type, error, traceback
        FROM dramatiq.history WHERE id = %(id)s ORDER BY ended_at
    """
    return read(database, Attempt, sql, id=id)


def parents(database: Database, ids: Sequence[str], limit: int) -> list[Relative]:
    """Those that will not finish by themselves come first."""
    sql = """
        SELECT * FROM (
            SELECT child::text, parent::text, kind,
                CASE
                    WHEN status = 'met' OR (id IS NULL AND maybe_pruned) THEN 'done'
                    ELSE coalesce(state, 'unsent')
                END AS state
            FROM dramatiq.dependency LEFT JOIN dramatiq.job ON id = parent WHERE child = ANY (%(ids)s::uuid[])
        ) AS edge
        ORDER BY state NOT IN ('dead', 'cancelled', 'unsent'), state = 'done', kind, parent LIMIT %(limit)s
    """
    return read(database, Relative, sql, ids=list(ids), limit=limit)


def unmet_parents(database: Database, id: str) -> int:
    sql = "SELECT count(*) FROM dramatiq.dependency WHERE child = %(id)s AND status <> 'met'"
    return read(database, int, sql, id=id)[0]


def children(database: Database, ids: Sequence[str], limit: int) -> list[Relative]:
    sql = """
        SELECT parent::text, child::text, kind, state
        FROM (SELECT * FROM dramatiq.dependency WHERE parent = ANY (%(ids)s::uuid[]) LIMIT %(limit)s) AS edge
        JOIN dramatiq.job ON id = child ORDER BY kind, sent_at, child
    """
    return read(database, Relative, sql, ids=list(ids), limit=limit)


def key_holder(database: Database, job: Job) -> Job | None:
    """The job whose turn it is at this one's concurrency key."""
    sql = f"""
        SELECT {_COLUMNS} FROM dramatiq.job
        WHERE kind = %(kind)s AND concurrency_key = %(key)s AND hold IS NULL
            AND stored_state IN ('queued', 'consumed') AND id <> %(id)s
        LIMIT 1
    """
    return next(iter(read(database, Job, sql, kind=job.kind, key=job.concurrency_key, id=job.id)), None)
