"""`why`: what a job or a queue is waiting for."""

import re

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.naming import as_launched
from mainline_jobs.cli.output import console, json_option, print_json, text
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.status import why_queue
from mainline_jobs.insight.why import explain_postponed
from mainline_jobs.options import job_id
from mainline_jobs.store.reading.jobs import postponed

_JOB_ID = re.compile(r"\s*[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\s*", re.IGNORECASE)


@click.command()
@click.argument("subject", metavar="JOB|QUEUE")
@json_option
@app_option
def why(subject: str, as_json: bool) -> None:
    """Say why a job is waiting, or what holds up a queue."""
    database = open_database()
    if not _JOB_ID.fullmatch(subject):
        about, answer = {"queue": subject}, why_queue(database, subject)
    elif unsent := postponed(database, job_id(subject)):
        about = {"id": unsent.id, "kind": unsent.kind, "queue": unsent.queue, "state": "blocked"}
        answer = explain_postponed(unsent)
    else:
        job = find_job(database, subject)
        about = {"id": job.id, "kind": job.kind, "queue": job.queue, "state": job.state}
        answer = why_job(database, job)
    if as_json:
        print_json(about | vars(answer) | {"fix": answer.fix and as_launched(answer.fix)})
        return
    console().print(text(f"{about.get('kind', subject)}: {answer.text}."), soft_wrap=True)
    if answer.fix:
        console().print(text(as_launched(answer.fix), "dim"), soft_wrap=True)
