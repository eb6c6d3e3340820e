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


_WHY_DETAILS = """
If several reasons apply, it gives the first in this list. Among the rate and tenant limits, it gives the one
that will hold the job longest.

\b
The reasons:
  running, done      The job is not waiting.
  dead, cancelled    It has ended. If it died of a step's final failure, the
                     fix is `retry --from`.
  sleeping, backoff  It waits in a step, for a time or for the step's next
                     try.
  signal, event      It waits in a step, for a signal or an event.
  children           It waits in a step, for the jobs that it called.
  postponed          It is a pipeline's step or a callback that cannot be
                     stored yet, because an open transaction has sent the
                     same message or idempotency key.
  blocked            It waits for its parents. Dead, cancelled and unsent
                     ancestors are named, however far back.
  debounce, batch    It waits for its key's sends to stop, or for its batch
                     to fill.
  scheduled          It is not due yet, or has snoozed itself.
  retrying           It failed, and its next attempt is not due yet.
  paused             Its queue, kind, tenant or named limit is paused.
  no_worker          No worker serves its queue, or none of a release that
                     can read it.
  renaming           Workers are moving its kind's jobs to a new name.
  cannot_claim       All of its queue's workers report an error. A worker
                     with no connection cannot report, and gives no_worker.
  unknown_kind       None of its queue's workers knows its kind, or a
                     dramatiq-pg producer sent it to an undeclared queue and
                     its kind has no route.
  concurrency_key    Another job has its key, or comes before it.
  rate_limit         Its kind is at its rate limit.
  tenant_rate_limit  Its tenant is at its rate limit for this kind.
  shared_limit       A named limit is used up.
  tenant_limit       Its tenant is running as many jobs as it may.
  fleet_limit        Its queue is at its fleet limit.
  budget_full        It waits for a thread.
  ready              It is about to start.
  idle               The queue is empty, and has a worker.

Of several waits in steps, the first gives the reason. A job that is cancelling has the reason of whatever it
waits for. If a parent is a later step of a pipeline, `why` looks for the step that the pipeline is at among
the 1,000 jobs made nearest to it and 5,000 dead and cancelled ones, provided that they are stored as JSON.

For a queue, the reason is what holds up the kind and tenant of its oldest ready job. That job may also wait
for its own concurrency key. Jobs of paused kinds and tenants are counted apart. In a large backlog, it names
the tenants of the jobs that have waited longest.

The place in line leaves out other kinds and tenants that are paused or at a limit now. In a fair queue it is
an estimate. The time uses each kind's mean duration over the last hour, and cannot foresee later sends. There
is none while a kind ahead has no history or a thread is stuck.

\b
--json prints:
  id, kind, queue, state  The job. For a queue, there is only queue.
  reason, text, fix       The answer, and what you could do or null.
  ahead                   How many jobs start first, if it waits for a
                          thread or a limit.
  starts_in               The estimate, or null. For a queue it is the last
                          ready job's, and is null if tenants have limits.
  waits_for               The ids of up to 100 unfinished parents, or of the
                          job that has its key.
  stalled_by              The ancestors that will not finish by themselves,
                          or the dead and cancelled jobs of a failed call.
  step, signal            The first step that it waits in, and the first
                          signal that it waits for.
  signals, events         All that it waits for.
  retry_from              The step whose final failure it died of.
"""


@click.command(epilog=_WHY_DETAILS)
@click.argument("subject", metavar="JOB|QUEUE")
@json_option
@app_option
def why(subject: str, as_json: bool) -> None:
    """Say why a job is waiting, or what holds up a queue.

    JOB is a job's id, and QUEUE a queue's name. The answer has a fix, and an estimate of the start if there
    is one.
    """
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
