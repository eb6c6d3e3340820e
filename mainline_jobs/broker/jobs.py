"""How one job is getting on, for an app to show."""

from dataclasses import dataclass
from typing import Any

from mainline_jobs.errors import NoSuchJob
from mainline_jobs.names import Kinds
from mainline_jobs.options import job_id
from mainline_jobs.store import Database
from mainline_jobs.store.reading import step_waits, steps
from mainline_jobs.store.reading.steps import JobProgress


@dataclass(frozen=True)
class JobStatus:
    id: str
    kind: str
    state: str
    attempt: int
    tenant: str | None
    step: str | None  # The step that it waits in, or the first of several.
    progress: JobProgress | None
    # The jobs that its step.call has sent, by state. Not a Counter, which dataclasses.asdict garbles.
    children: dict[str, int]
    result: Any  # None unless it is done and has stored one.
    error_type: str | None  # What it died of, or will retry after.


def status_of(database: Database, kinds: Kinds, job: object) -> JobStatus:
    if (found := steps.summary(database, job_id(job))) is None:
        raise NoSuchJob.of(job_id(job))
    waiting = (
        step_waits.waiting_in(database, found.id)
        if found.state in ("scheduled", "retrying", "blocked")
        else []
    )
    return JobStatus(
        found.id,
        kinds.name_here(found.kind),
        found.state,
        found.attempt,
        found.tenant,
        step=next((wait.name for wait in waiting if wait.sort != "timer"), None),
        progress=steps.progress(database, found.id),
        children=steps.children(database, found.id),
        result=kinds.result(found.kind, found.result) if found.result and found.state == "done" else None,
        error_type=found.error_type,
    )
