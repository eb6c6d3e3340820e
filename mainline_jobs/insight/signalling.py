"""An operator's signals and events, which the audit records without their payloads."""

from mainline_jobs.insight.opening import open_job
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.store import Database, audit
from mainline_jobs.store.callers import Query
from mainline_jobs.store.reading import jobs


def recording_signal(database: Database, job: str, name: str) -> Query:
    """The query to send a signal with. Its name may be made from one of the job's secrets."""
    check_step_name(name)
    for found in jobs.by_id(database, [job_id(job)]):
        name = open_job(database, found.id, jobs.contents(database, found.id).message).mask.name(name)
    entry = audit.entry("signal", job=job_id(job), name=name)
    return audit.recording(database.query, entry, when="answer = 'sent'")


def recording_event(database: Database, name: str, tenant: str | None) -> Query:
    """The query to set an event with. Only the first of a name has any effect."""
    return audit.recording(database.query, audit.entry("set event", name=name, tenant=tenant), when="answer")
