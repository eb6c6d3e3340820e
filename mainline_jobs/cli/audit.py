"""`audit`: what operators have done."""

from collections.abc import Sequence

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.output import TextTable, console, json_option, print_json
from mainline_jobs.insight.audit import action_text, audit_filter, filter_text
from mainline_jobs.insight.text import moment
from mainline_jobs.store.reading.audit import AuditRow, entries

_AUDIT_DETAILS = """
\b
--json prints a list of entries, each with:
  id                                Its number, for --before.
  at, who, action                   When, by whom, and what was done.
  via                               dashboard, command, job or code.
  queue, kind, tenant, job, filter  What it was applied to.
  name                              The limit, schedule, signal, event or
                                    step.
  value                             What was set.
  jobs                              How many jobs it changed. A change that
                                    was killed halfway has its true count.
  times, last_at                    How often a program repeated it, and
                                    when its last repeat or batch was.
  erased                            Whether erasing a tenant has removed its
                                    tenant, job or name.
"""


@click.command(epilog=_AUDIT_DETAILS)
@click.option("--who", metavar="TEXT", help="Only actions by someone whose name contains TEXT.")
@click.option("--action", help="Only this action, such as cancel or reveal.")
@click.option("--tenant", help="Only actions that named this tenant, or one of its jobs.")
@click.option("--job", metavar="JOB", help="Only actions that reached this job, even if it is gone.")
@click.option(
    "--before",
    type=click.IntRange(1, 2**62),
    metavar="ENTRY",
    help="Only entries before the one with this id.",
)
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, help="The most entries to show."
)
@json_option
@app_option
def audit(before: int | None, limit: int, as_json: bool, **typed: str | None) -> None:
    """List what operators have done, the latest first."""
    found = entries(open_database(), audit_filter(typed, before), limit + 1)
    if as_json:
        print_json(found[:limit])
    elif found:
        print_entries(found[:limit])
    else:
        click.echo("No entries match." if before or any(typed.values()) else "Nothing has been recorded.")
    if len(found) > limit:
        click.echo(f"There are more. Raise --limit, or go on with --before {found[limit - 1].id}.", err=True)


def print_entries(found: Sequence[AuditRow], of_job: bool = False) -> None:
    table = TextTable("When", "Who", "Via", "Action", "On", ">Jobs")
    for entry in found:
        repeats = f" ({entry.times:,} times, until {moment(entry.last_at)})" if entry.times > 1 else ""
        job = f"job {entry.job}" if entry.job and not of_job else None
        on = ", ".join(filter(None, (job, filter_text(entry))))
        jobs = None if entry.jobs is None else f"{entry.jobs:,}"
        table.add(moment(entry.at), entry.who, entry.via, action_text(entry) + repeats, on or None, jobs)
    console().print(table)
