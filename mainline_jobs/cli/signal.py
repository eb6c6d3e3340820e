"""`signal` and `event`."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.output import console, text
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.signalling import recording_event, recording_signal
from mainline_jobs.steps import signals


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job")
@click.argument("name")
@click.argument("payload", default="")
@app_option
def signal(job: str, name: str, payload: str) -> None:
    """Send a signal to a job's step.wait_for or wait_for_any. PAYLOAD is JSON, such as '{"ok": true}'."""
    database = open_database()
    signals.send(recording_signal(database, job, name), job, name, signals.parse(payload))
    click.echo(f"Sent {name!r}.")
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
