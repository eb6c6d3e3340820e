"""`erase`."""

from datetime import timedelta

import click

from mainline_jobs import erasure
from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.control import Control
from mainline_jobs.insight.text import counted, printable
from mainline_jobs.sending.options import check_key
from mainline_jobs.store.erasure import counts_of


@click.command()
@click.option("--tenant", required=True, help="The tenant's name, as its sends gave it.")
@click.option(
    "--timeout",
    type=click.IntRange(0, 86_400),
    default=erasure.TIMEOUT.seconds,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for its running jobs to stop.",
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
@app_option
def erase(tenant: str, timeout: int, yes: bool) -> None:
    """Stop a tenant's work, and delete its jobs, schedules and name for good. It can be run again."""
    database = open_database()
    if not yes:
        has = counts_of(database, check_key("tenant", tenant))
        click.echo(
            printable(
                f"Tenant {tenant!r} has {counted(has.jobs, 'job')} ({has.running:,} running) and "
                f"{counted(has.schedules, 'schedule')}. They are deleted with all of their records. "
                "Jobs with steps get no time to compensate."
            )
        )
        click.confirm("This cannot be undone. Go on? (--yes does not ask)", abort=True)
    count = Control(database).erase(tenant=tenant, timeout=timedelta(seconds=timeout))
    click.echo(f"Erased the tenant, with {counted(count, 'job')}.")
