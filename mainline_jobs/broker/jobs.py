"""What `broker.job` returns, for an app to show to its users."""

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
    """One job's state at the moment when `broker.job` read it.

    Attributes:
        id: The job's id. For a send that was merged, it is that of the job that it was merged into.
        kind: The actor's name.
        state: One of scheduled, blocked, ready, running, retrying, done, dead and cancelled.
        attempt: The number of its attempt, from 1.
        tenant: Whose job it is.
        step: The step that it waits in, or the first of several.
        progress: The `done`, `total` and `note` that it last reported.
        children: How many of the jobs that its `step.call`s have sent are in each state.
        result: What it returned, if it is done and has stored that.
        error_type: The name of the error that it died of, or will be retried after.
    """

    id: str
    kind: str
    state: str
    attempt: int
    tenant: str | None
    step: str | None
    progress: JobProgress | None
    # This is not a Counter, which dataclasses.asdict would garble.
    children: dict[str, int]
    result: Any
    error_type: str | None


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
