"""`signal` and `event`: answer a job that waits in a step."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.orders import give_or_fail
from mainline_jobs.cli.output import console, text
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.signalling import recording_event, recording_signal
from mainline_jobs.orders.signals import AnswerWait
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.steps import signals

_SIGNAL_DETAILS = """
The command answers one wait: the job's first wait for NAME, or the one that --step names. If that wait has
been answered or is over, it sends nothing and exits with 1. So if two people approve, the second does not
approve the job's next wait.

If the job has not reached its first wait for NAME, it keeps the signal until then. A dead job keeps it for
its retry. A done or cancelled job cannot take one.
"""


@click.command(context_settings={"ignore_unknown_options": True}, epilog=_SIGNAL_DETAILS)
@click.argument("job")
@click.argument("name")
@click.argument("payload", default="")
@click.option("--step", metavar="STEP", help="Answer this wait, as `why` names it: 'approve #2'.")
@click.option("--any-wait", is_flag=True, help="Let whichever wait comes next take it, like broker.signal.")
@app_option
def signal(job: str, name: str, payload: str, step: str | None, any_wait: bool) -> None:
    """Answer a job's step.wait_for or step.wait_for_any.

    JOB is the job's id, and NAME is the signal's name. PAYLOAD is JSON, such as '{"ok": true}', and is null
    if you leave it out. `why JOB` prints the command to use.
    """
    if any_wait and step is not None:
        raise click.UsageError("Give either --step or --any-wait.")
    check_step_name(name)
    database, value = open_database(), signals.parse(payload)
    found = find_job(database, job)
    if any_wait or found.state in ("done", "cancelled"):  # For a finished job, `send` raises the right error.
        signals.send(recording_signal(database, job, name), job, name, value)
        click.echo(f"Sent {name!r}.")
    else:
        give_or_fail(database, AnswerWait(found.id, name, value, step))
    found = find_job(database, job)
    answer = why_job(database, found)
    if found.state == "dead":
        click.echo("The job is dead, and keeps it for its retry.")
    # The job keeps a signal of any name for a later wait, so without this a typo would seem to have worked.
    elif (answer.signals or answer.events) and name not in answer.signals:
        console().print(text(f"The job waits for something else: {answer.text}."), soft_wrap=True)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("payload", default="")
@click.option("--tenant", help="The tenant that it belongs to. Erasing that tenant removes it.")
@app_option
def event(name: str, payload: str, tenant: str | None) -> None:
    """Set an event, for every job that waits for it now or later.

    NAME is the name in step.wait_for_event. PAYLOAD is JSON, such as '{"ok": true}', and is null if you leave
    it out. If the event was set already, it keeps its first payload, and the command says so and exits with
    0.
    """
    if signals.set_event(
        recording_event(open_database(), name, tenant), name, signals.parse(payload), tenant
    ):
        click.echo(f"Set the event {name!r}.")
    else:
        click.echo(f"The event {name!r} was set already, and keeps its first payload.")
