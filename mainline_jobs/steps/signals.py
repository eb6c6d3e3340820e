"""Sending a signal and setting an event, alone or in the caller's transaction."""

import json
import uuid
from datetime import datetime

from mainline_jobs import encoding
from mainline_jobs.errors import JobFinished, MessageError, NoSuchJob
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_key, check_step_name
from mainline_jobs.steps.spans import sender_context
from mainline_jobs.store import steps
from mainline_jobs.store.callers import AsyncQuery, Query
from mainline_jobs.store.connection import Row
from mainline_jobs.store.sending import Statement
from mainline_middleware import current_job


def send(query: Query, job: object, name: str, payload: object, for_wait: datetime | None = None) -> None:
    """Send a signal. With `for_wait`, only the wait that began at that moment can take it."""
    _check(job, name, query(*_signal(job, name, payload, for_wait)))


async def asend(query: AsyncQuery, job: object, name: str, payload: object) -> None:
    _check(job, name, await query(*_signal(job, name, payload, None)))


def set_event(query: Query, name: str, payload: object, tenant: object = None) -> bool:
    """Set an event. Returns False if one of that name is set already."""
    [(first,)] = query(*_event(name, payload, tenant))
    return bool(first)


async def aset_event(query: AsyncQuery, name: str, payload: object, tenant: object = None) -> bool:
    [(first,)] = await query(*_event(name, payload, tenant))
    return bool(first)


def parse(typed: str) -> object:
    """Parse a payload that an operator has typed. Blank text is None."""
    try:
        return json.loads(typed) if typed.strip() else None
    except (ValueError, RecursionError):
        raise MessageError(
            'the payload is not JSON. Write it as true, 42, "text in quotes" or {"ok": true}.'
        ) from None


def _signal(job: object, name: str, payload: object, for_wait: datetime | None) -> Statement:
    check_step_name(name)
    text = _payload(f"signal {name!r} cannot be sent", payload)
    return steps.signal(str(uuid.uuid4()), job_id(job), name, text, sender_context(), for_wait)


def _event(name: str, payload: object, tenant: object) -> Statement:
    check_step_name(name)
    if tenant is None and (job := current_job()):
        tenant = job.tenant
    owner = None if tenant is None else check_key("tenant", tenant)
    return steps.set_event(name, _payload(f"event {name!r} cannot be set", payload), sender_context(), owner)


def _payload(what: str, payload: object) -> str:
    encoding.encode_value(what, "its payload", payload)  # Refuses one that is past a limit.
    try:
        # JSON whatever the app's encoder, since the command and the dashboard send without the app.
        return json.dumps(payload, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise MessageError(f"{what}: its payload is not JSON ({error}). Pass plain data.") from None


def _check(job: object, name: str, rows: list[Row]) -> None:
    [(answer,)] = rows
    if answer == "unknown":
        raise NoSuchJob.of(job_id(job))
    if answer != "sent":
        fix = "" if answer == "done" else " Retry the job first."
        raise JobFinished(f"job {job_id(job)} is {answer}, so signal {name!r} was not sent.{fix}")
