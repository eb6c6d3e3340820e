"""`list` and `show`."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import click
from rich.text import Text

from mainline_jobs.cli.app import app_option, app_was_typed, open_database
from mainline_jobs.cli.audit import print_entries
from mainline_jobs.cli.output import TextTable, console, duration, json_option, print_json, text
from mainline_jobs.insight.contents import as_text
from mainline_jobs.insight.jobs import JobDetail, find_job, show_job
from mainline_jobs.insight.lists import ListedJob, filter_from, last_changed, read_page
from mainline_jobs.insight.steps import Course, progress_text, states_text
from mainline_jobs.insight.text import counted, either, ending_text, listed, moment, never_comes
from mainline_jobs.insight.typing_slips import meant_filter, tidied
from mainline_jobs.store.reading import failures, fleet
from mainline_jobs.store.reading.lists import Place, Stretch

_STYLES = {"running": "cyan", "done": "green", "dead": "red", "retrying": "yellow", "blocked": "magenta"}


@click.command("list")
@click.option("--state", help="Only jobs in this state.")
@click.option("--queue", help="Only jobs in this queue.")
@click.option("--kind", help="Only jobs of this kind.")
@click.option("--tenant", help="Only this tenant's jobs.")
@click.option(
    "--search",
    metavar="TEXT",
    help="Only jobs with this in their arguments, their latest error, or what they wait for.",
)
@click.option("--before", metavar="JOB", help="Only jobs sent before this one, to go on with a search.")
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
def list_command(
    limit: int, as_json: bool, search: str | None, before: str | None, **typed: str | None
) -> None:
    """List jobs, the latest to change first. With --search or --before, the latest to be sent."""
    database = open_database()
    wanted, search = meant_filter(database, filter_from(typed)), tidied(search or "")
    stopped_at = None
    if search or before:
        last = find_job(database, before) if before else None
        start = Place(last.sent_at, last.id) if last else None
        page = read_page(database, wanted, Stretch(start), limit, search)
        jobs, more, stopped_at = page.jobs, page.older is not None, page.stopped_at
    else:
        found = last_changed(database, wanted, limit + 1)
        jobs, more = found[:limit], len(found) > limit
    if as_json:
        print_json(jobs)
    elif jobs:
        _print(jobs, fleet.now(database))
    elif not stopped_at:
        click.echo("No jobs match." if search or before or any(typed.values()) else "There are no jobs.")
        if wanted.error and (errors := {failure.error_type for failure in failures.recent(database)}):
            console().print(text(f"Recent errors: {listed(sorted(errors), 10)}."), soft_wrap=True)
    if stopped_at:
        reached = f"The search stopped short, at jobs sent {moment(stopped_at.sent_at)}."
        click.echo(f"{reached} Filter them, or go on with --before {stopped_at.id}.", err=True)
    elif more and not as_json:
        click.echo(f"These are the latest {limit:,}. Raise --limit, or filter them.", err=True)


def _print(jobs: Sequence[ListedJob], now: datetime) -> None:
    out = console()
    headings = ["Job", "Kind", "State", ">Changed"]
    # An id is of no use unless it is whole, so a narrow terminal does without the other columns.
    if out.width >= 140:
        headings += ["Queue", ">Attempt", "Arguments", "Error"]
    if any(job.tenant for job in jobs) and out.width >= 100:
        headings.insert(2, "Tenant")
    table = TextTable(*headings)
    table.columns[0].no_wrap = True
    for job in jobs:
        timed = job.state in ("scheduled", "retrying") and not never_comes(job.run_at - now)
        due = f", due in {duration(job.run_at - now)}" if timed else ""
        if awaited := job.awaited():
            due = f", waits for {awaited}"
        if job.cancelling:
            due = f", cancelling{due}"
        cells = {
            "Job": job.id,
            "Kind": job.kind,
            "Tenant": job.tenant,
            "State": text(job.state + due, _STYLES.get(job.state, "")),
            ">Changed": f"{duration(now - job.changed_at)} ago",
            "Queue": job.queue,
            ">Attempt": job.attempt,
            "Arguments": job.arguments,
            "Error": job.error_type or "",
        }
        table.add(*(cells[heading] for heading in headings))
    out.print(table)


@click.command()
@click.argument("job")
@click.option(
    "--reveal", is_flag=True, help="Print secrets, which are otherwise masked. The audit records it."
)
@json_option
@app_option
def show(job: str, reveal: bool, as_json: bool) -> None:
    """Show a job, with its arguments, attempts and tracebacks. With --app, the app's encoder decodes it."""
    detail = show_job(open_database(), job, whole=as_json, reveal=reveal, with_app=app_was_typed())
    if as_json:
        print_json(detail)
        return
    out = console()
    for label, value in _fields(detail):
        shown = text(moment(value) if isinstance(value, datetime) else value)
        out.print(Text.assemble((f"{label:<17}", "bold"), shown), soft_wrap=True)
    _print_steps(detail.course)
    for attempt in detail.attempts:
        heading = f"\nAttempt {attempt.attempt}: {ending_text(attempt.ending)} at {moment(attempt.ended_at)}"
        if attempt.started_at and attempt.ready_at:
            waited, ran = attempt.started_at - attempt.ready_at, attempt.ended_at - attempt.started_at
            heading += f", after waiting {duration(waited)} and running {duration(ran)}"
        out.print(text(heading, "bold"), soft_wrap=True)
        if attempt.error_type:
            out.print(text(f"{attempt.error_type}: {attempt.error}", "red"), soft_wrap=True)
        if attempt.traceback:
            out.print(text(attempt.traceback.rstrip()), soft_wrap=True)
    if detail.audit:
        out.print()
        print_entries(detail.audit, of_job=True)


def _print_steps(course: Course) -> None:
    if not course.steps:
        return
    table = TextTable("Step", "Sort", "State", "Started", ">Took", "Value")
    for step in course.steps:
        took = duration(step.ended_at - step.started_at) if step.started_at and step.ended_at else None
        value = step.value and (step.value.problem or as_text(step.value.value))
        if step.signals and not value:
            value = f"for {either(step.signals)}"
        table.add(step.label, step.sort, ending_text(step.state), moment(step.started_at), took, value)
    out = console()
    out.print("", table)
    if course.earlier_steps:
        click.echo(f"These are the latest. With --json it prints {course.earlier_steps:,} more.")
    for step in course.steps:
        if step.failures:
            out.print(text(f"\nStep {step.label}: {counted(len(step.failures), 'failure')}", "bold"))
            for failure in step.failures:
                error = f"{failure.error_type}: {failure.error}".removesuffix(": ")
                out.print(text(f"{moment(failure.failed_at)}  {error}", "red"), soft_wrap=True)
            if traceback := step.failures[-1].traceback.rstrip():
                out.print(text(traceback), soft_wrap=True)
    if course.earlier_failures:
        click.echo(f"With --json it prints {counted(course.earlier_failures, 'earlier failure')}.")


def _fields(job: JobDetail) -> Iterator[tuple[str, object]]:
    # Dramatiq keeps the last traceback among the options, and the attempts show it better.
    options = {name: value for name, value in (job.options or {}).items() if name != "traceback"}
    fields = {
        "Job": job.id,
        "Kind": job.kind,
        "Queue": job.queue,
        "Tenant": job.tenant,
        "State": text(job.state + ", cancelling" * job.cancelling, _STYLES.get(job.state, "")),
        "Why": job.why.text,
        "Attempt": job.attempt,
        "Priority": job.priority or None,
        "Unique key": job.unique_key,
        "Concurrency key": job.concurrency_key,
        "Sent": job.sent_at,
        "Due": None if job.why.signals or job.why.events else job.run_at,
        "Started": job.started_at,
        "Progress": job.course.progress and progress_text(job.course.progress),
        "Called": states_text(job.course.called) if job.course.called else None,
        "Signals": listed([one.name for one in job.course.signals], 10) if job.course.signals else None,
        "Args": None if job.args is None else as_text(job.args),
        "Kwargs": as_text(job.kwargs) if job.kwargs else None,
        "Options": as_text(options) if options else None,
    }
    yield from ((label, value) for label, value in fields.items() if value is not None)
    for label, part in (("Message", job.unreadable), ("Result", job.result)):
        if part:
            yield label, f"{part.problem}\n{part.beginning}".rstrip() if part.problem else as_text(part.value)
    for label, relatives in (("Parent", job.parents), ("Child", job.children)):
        for relative in relatives:
            yield label, f"{relative.id}  {relative.kind or '-'}  {relative.state}"
