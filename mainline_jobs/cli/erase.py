"""`erase`: delete everything of one tenant's."""

from datetime import timedelta

import click

from mainline_jobs import erasure
from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.orders import ask_and_give, give
from mainline_jobs.orders.erasure import EraseTenant, offer_erasure
from mainline_jobs.sending.options import check_key

_ERASE_DETAILS = """
It exits with 1 if anything is left after --timeout, such as a job that is still running. The tenant then
stays paused, and you can run the command again.
"""


@click.command(epilog=_ERASE_DETAILS)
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
    """Delete a tenant's jobs, schedules and name for good.

    It asks first, and then stops the tenant's work. Jobs with steps get no time to compensate.
    """
    database, tenant, wait = open_database(), check_key("tenant", tenant), timedelta(seconds=timeout)
    if yes:
        give(database, EraseTenant(tenant, wait))
    else:
        ask_and_give(database, offer_erasure(database, tenant, wait))
