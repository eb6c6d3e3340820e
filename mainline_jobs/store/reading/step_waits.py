"""What suspended jobs wait for in their steps, and how far a cancellation has got."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from mainline_jobs.store.database import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading.rows import read, read_one
from mainline_jobs.store.reading.steps import in_order

# For a row of dramatiq.queue, whether its job may be suspended. With an error it is in a retry's backoff.
_SUSPENDED = "hold IN ('time', 'parents') AND forced AND error_type IS NULL"
_OPEN = "step.job = message_id AND step.ending IS NULL AND step.claim <> 0"
_SIGNALS = "CASE sort WHEN 'wait_for' THEN ARRAY[name] WHEN 'wait_for_any' THEN signals END"
# For such a row, arrays with the names of the signals and of the events that its job waits for, or NULL.
AWAITED_SIGNALS = f"""CASE WHEN {_SUSPENDED} THEN ARRAY(
    SELECT unnest({_SIGNALS}) FROM (SELECT * FROM dramatiq.step WHERE {_OPEN} ORDER BY {in_order()}) AS step
) END"""
AWAITED_EVENTS = f"""CASE WHEN {_SUSPENDED} THEN ARRAY(
    SELECT name FROM dramatiq.step WHERE {_OPEN} AND sort = 'wait_for_event' ORDER BY {in_order()}
) END"""


@dataclass(frozen=True)
class OpenWait:
    sort: str
    name: str
    occurrence: int
    due_at: datetime | None = None
    signals: Sequence[str] = ()  # The signals that would end the wait.
    answered: bool = False  # Whether its signal or event came in time, and a worker has yet to wake the job.
    tries: int | None = None  # For a backoff, how often its step has failed, and with what.
    error_type: str | None = None
    children: Mapping[str, int] | None = None  # For a call, its unfinished jobs by state.


@dataclass(frozen=True)
class CancelState:
    """What a job's steps mean for cancelling and retrying it."""

    has_steps: bool = False
    cancelling: bool = False  # It was cancelled, and runs on so that it can compensate.
    told: bool = False  # It has continued past a Cancelled, which every later run raises again.
    too_new: bool = False  # Every worker of its queue is of an older release, which would misread it.


@dataclass(frozen=True)
class CancelReach:
    """Counts of the jobs that a cancel will not end at once, since they have steps or are compensating."""

    with_steps: int
    cancelling: int


def waiting_in(database: Database, id: str) -> list[OpenWait]:
    """The steps in which the job's last run was suspended, if that is how it ended. Timeouts come last."""
    sql = f"""
        SELECT sort, name, occurrence, due_at, coalesce({_SIGNALS}, '{{}}'),
            EXISTS (SELECT FROM dramatiq.next_signal(step)) OR sort = 'wait_for_event' AND EXISTS (
                SELECT FROM dramatiq.event WHERE name = step.name AND set_at <= coalesce(due_at, 'infinity')
            ),
            tries,
            (
                SELECT error_type FROM dramatiq.step_failure
                WHERE (job, name, occurrence) = (step.job, step.name, step.occurrence) AND sort = 'backoff'
                ORDER BY claim DESC, number DESC LIMIT 1
            ),
            (
                SELECT json_object_agg(state, jobs ORDER BY state) FROM (
                    SELECT now.state, count(*) AS jobs FROM dramatiq.called,
                        LATERAL (SELECT state FROM dramatiq.job WHERE id = child OFFSET 0) AS now
                    WHERE (job, name, occurrence) = (step.job, step.name, step.occurrence) AND sort = 'call'
                        AND called.ending IS NULL AND now.state NOT IN ('done', 'dead', 'cancelled')
                    GROUP BY now.state
                ) AS unfinished
            )
        FROM dramatiq.step
        WHERE job = %(id)s AND ending IS NULL AND claim = (
            SELECT CASE ending WHEN 'snoozed' THEN claim END FROM dramatiq.attempt WHERE message_id = %(id)s
            ORDER BY claim DESC LIMIT 1
        ) AND (SELECT state = 'queued' FROM dramatiq.queue WHERE message_id = %(id)s)
        ORDER BY sort = 'timer', {in_order()} LIMIT 100
    """
    return read(database, OpenWait, sql, id=id)


def listening(database: Database, queues: Sequence[str]) -> dict[str, dict[str, int]]:
    """How many of each queue's scheduled jobs wait for a 'signal', an 'event' or 'children'."""
    sql = f"""
        SELECT queue_name, what, count(*) FROM (
            SELECT job, max(
                CASE sort WHEN 'call' THEN 'children' WHEN 'wait_for_event' THEN 'event' ELSE 'signal' END
            ) AS what
            FROM dramatiq.step WHERE ending IS NULL AND claim <> 0 AND (sort = 'call' OR sort LIKE 'wait%%')
            GROUP BY job
        ) AS open JOIN dramatiq.queue ON message_id = job
        WHERE queue_name = ANY (%(queues)s) AND hold = 'time' AND run_at > now() AND {_SUSPENDED}
        GROUP BY queue_name, what ORDER BY what DESC
    """
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for queue, what, jobs in read(database, lambda *row: row, sql, queues=list(queues)) if queues else ():
        found[queue][what] = jobs
    return found


def cancel_state(database: Database, id: str) -> CancelState:
    """Return how far a cancellation of this job has got, and whether any worker can run it."""
    sql = """
        SELECT dramatiq.has_steps(message_id), cancelling, dramatiq.was_told(message_id),
            coalesce(min_version > (
                SELECT max(coalesce(version, 2)) FROM dramatiq.worker WHERE queue_name = job.queue_name
            ), false)
        FROM dramatiq.queue AS job WHERE message_id = %(id)s
    """
    return next(iter(read(database, CancelState, sql, id=id)), CancelState())


def cancel_reach(database: Database, wanted: Filter) -> CancelReach:
    unfinished = wanted.where(["scheduled", "blocked", "ready", "running", "retrying"])
    sql = f"""
        SELECT count(*) FILTER (WHERE NOT cancelling), count(*) FILTER (WHERE cancelling) FROM dramatiq.queue
        WHERE message_id IN (
            SELECT id FROM dramatiq.job WHERE {unfinished} AND id IN (SELECT step.job FROM dramatiq.step)
        )
    """
    return read_one(database, CancelReach, sql, **vars(wanted))
