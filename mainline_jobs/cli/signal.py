"""`signal` and `event`."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.orders import give_or_fail
from mainline_jobs.cli.output import console, text
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.signalling import recording_event, recording_signal
from mainline_jobs.orders.signals import AnswerWait
from mainline_jobs.sending.options import check_step_name
from mainline_jobs.steps import signals


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job")
@click.argument("name")
@click.argument("payload", default="")
@click.option("--step", metavar="STEP", help="Answer this wait, as `why` names it: 'approve #2'.")
@click.option("--any-wait", is_flag=True, help="Let whichever wait comes next take it, like broker.signal.")
@app_option
def signal(job: str, name: str, payload: str, step: str | None, any_wait: bool) -> None:
    """Send a signal."""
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
    # A signal of any name is kept for a later wait, so a misspelt one would look as if it had worked.
    elif (answer.signals or answer.events) and name not in answer.signals:
        console().print(text(f"The job waits for something else: {answer.text}."), soft_wrap=True)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("payload", default="")
@click.option("--tenant", help="Whose it is, so that erasing that tenant removes it.")
@app_option
def event(name: str, payload: str, tenant: str | None) -> None:
    """Set the event for every step.wait_for_event(NAME). PAYLOAD is JSON, such as '{"ok": true}'."""
    if signals.set_event(
        recording_event(open_database(), name, tenant), name, signals.parse(payload), tenant
    ):
        click.echo(f"Set the event {name!r}.")
    else:
        click.echo(f"The event {name!r} was set already, and keeps its first payload.")
