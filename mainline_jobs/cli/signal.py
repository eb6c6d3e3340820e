"""`signal`."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.output import console, text
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.steps import signals


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job")
@click.argument("name")
@click.argument("payload", default="")
@app_option
def signal(job: str, name: str, payload: str) -> None:
    """Send a signal to a job's step.wait_for(NAME). PAYLOAD is JSON, such as '{"ok": true}'."""
    database = open_database()
    signals.send(database.query, job, name, signals.parse(payload))
    click.echo(f"Sent {name!r}.")
    # A signal of any name is kept for a later wait, so a misspelt one would look as if it had worked.
    if (answer := why_job(database, find_job(database, job))).signal not in (None, name):
        console().print(text(f"The job is now {answer.text}."), soft_wrap=True)
