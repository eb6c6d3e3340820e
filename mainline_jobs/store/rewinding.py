"""Retrying a job from one of its steps, which forgets that step and the later ones."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, cast

from mainline_jobs.store import audit
from mainline_jobs.store.control import change_with_lock_retries
from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read
from mainline_jobs.store.reading.steps import STEP_COLUMNS, StepName, StepRow, in_order

# Why a retry was refused. "unknown" means that there is no such job. "compensated" means that a step to be
# forgotten received Cancelled, so the job would go on as if it had never been cancelled.
Refusal = Literal["unknown", "no step", "running", "done", "compensated", "changed"]


@dataclass(frozen=True)
class Rewind:
    """What a retry from a step would undo."""

    steps: list[StepRow]
    unfinished_children: int  # Jobs that those steps sent with `step.call`. The retry cancels them.


def starting_points(database: Database, id: str) -> list[StepName]:
    """The steps that a job can be retried from, in order, including those that have only failures."""
    sql = """
        SELECT name, occurrence FROM (
            SELECT name, occurrence, coalesce(began, 0) AS began, started_at FROM dramatiq.step
            WHERE job = %(id)s AND sort NOT IN ('timer', 'cancel')
            UNION ALL SELECT name, occurrence, NULL, failed_at FROM dramatiq.step_failure WHERE job = %(id)s
        ) AS known
        GROUP BY name, occurrence ORDER BY min(began), min(started_at)
    """
    return read(database, StepName, sql, id=id)


def preview(database: Database, id: str, step: StepName) -> Rewind:
    forgotten = "dramatiq.steps_from(%(id)s, %(name)s, %(occurrence)s)"
    steps = f"SELECT {STEP_COLUMNS}, NULL, NULL FROM {forgotten} ORDER BY {in_order()}"
    children = f"""
        SELECT count(*) FROM {forgotten} AS step JOIN dramatiq.called USING (job, name, occurrence)
        WHERE sort = 'call'
            AND (SELECT state::text IN ('queued', 'consumed') FROM dramatiq.queue WHERE message_id = child)
    """
    given = {"id": id, **step._asdict()}
    return Rewind(read(database, StepRow, steps, **given), *read(database, int, children, **given))


def retry_from(
    database: Database, id: str, step: StepName, changed_at: datetime | None, shown_as: str | None = None
) -> Refusal | None:
    """Forget a step and the later ones, and retry the job. Returns None, or the reason why it did not.

    With `changed_at`, it acts only if the job has not changed since then. A step's name may hold a secret, so
    the audit record gets only `shown_as`, which has been masked.
    """
    call = """(
        WITH done (answer) AS MATERIALIZED (
            SELECT CASE WHEN (
                SELECT mtime <> %(changed_at)s FROM dramatiq.queue WHERE message_id = %(id)s FOR NO KEY UPDATE
            ) THEN 'changed' ELSE dramatiq.retry_from(%(id)s, %(name)s, %(occurrence)s) END
        )
        SELECT answer || dramatiq.record_action(CASE answer WHEN 'retried' THEN %(entry)s::jsonb END)::text
        FROM done
    )"""
    entry = audit.entry("retry from step", job=id, name=shown_as)
    answer = change_with_lock_retries(
        database, call, {"id": id, "changed_at": changed_at, "entry": entry, **step._asdict()}
    )
    return None if answer == "retried" else cast(Refusal, answer)
