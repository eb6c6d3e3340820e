"""`list` and `show`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click
from rich.text import Text

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.output import TextTable, console, duration, json_option, print_json, text
from mainline_jobs.insight.contents import as_text
from mainline_jobs.insight.jobs import JobDetail, list_jobs, show_job
from mainline_jobs.insight.text import listed, moment
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import fleet, history

_STYLES = {"running": "cyan", "done": "green", "dead": "red", "retrying": "yellow", "blocked": "magenta"}


@click.command("list")
@click.option("--state", help="Only jobs in this state.")
@click.option("--queue", help="Only jobs in this queue.")
@click.option("--kind", help="Only jobs of this kind.")
@click.option("--error", metavar="TYPE", help="Only jobs that died of, or will retry after, this error.")
@click.option(
    "--limit",
    type=click.IntRange(1, 1_000_000),
    default=50,
    show_default=True,
    metavar="N",
    help="The most jobs to list.",
)
@json_option
@app_option
def list_command(limit: int, as_json: bool, **wanted: Any) -> None:
    """List jobs, the latest to change first."""
    database = open_database()
    jobs = list_jobs(database, Filter(**wanted), limit + 1)
    if as_json:
        print_json(jobs[:limit])
        return
    if not jobs:
        click.echo("No jobs match." if any(wanted.values()) else "There are no jobs.")
        if wanted["error"] and (errors := history.recent_errors(database)):
            console().print(text(f"Recent errors: {listed(errors, 10)}."), soft_wrap=True)
        return
    now, out = fleet.now(database), console()
    # An id is of no use unless it is whole, so a narrow terminal does without the last columns.
    columns = 8 if out.width >= 140 else 4
    table = TextTable(
        *("Job", "Kind", "State", ">Changed", "Queue", ">Attempt", "Arguments", "Error")[:columns]
    )
    table.columns[0].no_wrap = True
    for job in jobs[:limit]:
        state, changed = text(job.state, _STYLES.get(job.state, "")), f"{duration(now - job.changed_at)} ago"
        row = (job.id, job.kind, state, changed, job.queue, job.attempt, job.arguments, job.error_type or "")
        table.add(*row[:columns])
    out.print(table)
    if len(jobs) > limit:
        click.echo(f"These are the latest {limit:,}. Raise --limit, or filter them.", err=True)


@click.command()
@click.argument("job")
@json_option
@app_option
def show(job: str, as_json: bool) -> None:
    """Show a job, with its arguments, attempts and tracebacks."""
    detail = show_job(open_database(), job, whole=as_json)
    if as_json:
        print_json(detail)
        return
    out = console()
    for label, value in _fields(detail):
        shown = text(moment(value) if isinstance(value, datetime) else value)
        out.print(Text.assemble((f"{label:<17}", "bold"), shown), soft_wrap=True)
    for attempt in detail.attempts:
        ending = "failed" if attempt.ending == "retry" else attempt.ending
        heading = f"\nAttempt {attempt.attempt}: {ending} at {moment(attempt.ended_at)}"
        if attempt.started_at and attempt.ready_at:
            waited, ran = attempt.started_at - attempt.ready_at, attempt.ended_at - attempt.started_at
            heading += f", after waiting {duration(waited)} and running {duration(ran)}"
        out.print(text(heading, "bold"), soft_wrap=True)
        if attempt.error_type:
            out.print(text(f"{attempt.error_type}: {attempt.error}", "red"), soft_wrap=True)
        if attempt.traceback:
            out.print(text(attempt.traceback.rstrip()), soft_wrap=True)


def _fields(job: JobDetail) -> Iterator[tuple[str, object]]:
    # Dramatiq keeps the last traceback among the options, and the attempts show it better.
    options = {name: value for name, value in (job.options or {}).items() if name != "traceback"}
    fields = {
        "Job": job.id,
        "Kind": job.kind,
        "Queue": job.queue,
        "State": text(job.state, _STYLES.get(job.state, "")),
        "Why": job.why.text,
        "Attempt": job.attempt,
        "Priority": job.priority or None,
        "Unique key": job.unique_key,
        "Concurrency key": job.concurrency_key,
        "Sent": job.sent_at,
        "Due": job.run_at,
        "Started": job.started_at,
        "Args": None if job.args is None else as_text(job.args),
        "Kwargs": as_text(job.kwargs) if job.kwargs else None,
        "Options": as_text(options) if options else None,
    }
    yield from ((label, value) for label, value in fields.items() if value is not None)
    for label, part in (("Message", job.unreadable), ("Result", job.result)):
        if part:
            yield label, f"{part.problem}\n{part.beginning}" if part.problem else as_text(part.value)
    for label, relatives in (("Parent", job.parents), ("Child", job.children)):
        for relative in relatives:
            yield label, f"{relative.id}  {relative.kind or '-'}  {relative.state}"
