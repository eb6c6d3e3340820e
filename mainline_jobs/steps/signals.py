"""Sending a signal, alone or in the caller's transaction."""

import uuid

from mainline_jobs import encoding
from mainline_jobs.errors import JobFinished, NoSuchJob
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Row
from mainline_jobs.store.sending import Statement


def send(query: Query, job: object, name: str, payload: object) -> None:
    _check(job, name, query(*_statement(job, name, payload)))


async def asend(query: AsyncQuery, job: object, name: str, payload: object) -> None:
    _check(job, name, await query(*_statement(job, name, payload)))


def _statement(job: object, name: str, payload: object) -> Statement:
    check_step_name(name)
    text = encoding.encode_value(f"signal {name!r} cannot be sent", "its payload", payload)
    return steps.signal(str(uuid.uuid4()), job_id(job), name, text)


def _check(job: object, name: str, rows: list[Row]) -> None:
    [(answer,)] = rows
    if answer == "unknown":
        raise NoSuchJob.of(job_id(job))
    if answer != "sent":
        fix = "" if answer == "done" else " Retry the job first."
        raise JobFinished(f"job {job_id(job)} is {answer}, so signal {name!r} was not sent.{fix}")
