"""`signal`."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.steps import signals


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job")
@click.argument("name")
@click.argument("payload", default="")
@app_option
def signal(job: str, name: str, payload: str) -> None:
    """Send a signal to a job's step.wait_for(NAME). PAYLOAD is JSON, such as '{"ok": true}'."""
    signals.send(open_database().query, job, name, signals.parse(payload))
    click.echo(f"Sent {name!r}.")
