"""Recording an operator's signals and events in the audit. We never record their payloads."""

from mainline_jobs.insight.masked_messages import read_masked
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.store import Database, audit
from mainline_jobs.store.callers import Query
from mainline_jobs.store.reading import jobs


def recording_signal(database: Database, job: str, name: str) -> Query:
    """Return a query function that also records the signal. We mask its name, which may contain a secret."""
    check_step_name(name)
    for found in jobs.by_id(database, [job_id(job)]):
        name = read_masked(database, found.id, jobs.contents(database, found.id).message).mask.name(name)
    entry = audit.entry("signal", job=job_id(job), name=name)
    return audit.recording(database.query, entry, when="answer = 'sent'")


def recording_event(database: Database, name: str, tenant: str | None) -> Query:
    """Return a query function that also records the event, unless one of that name was set already."""
    return audit.recording(database.query, audit.entry("set event", name=name, tenant=tenant), when="answer")
