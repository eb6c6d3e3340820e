"""`list` and `show`."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import click
from rich.text import Text

from mainline_jobs.cli.app import app_option, app_was_typed, open_database
from mainline_jobs.cli.audit import print_entries
from mainline_jobs.cli.output import STATE_HELP, TextTable, console, duration, json_option, print_json, text
from mainline_jobs.insight.contents import as_text
from mainline_jobs.insight.jobs import JobDetail, find_job, show_job
from mainline_jobs.insight.lists import ListedJob, filter_from, last_changed, read_page
from mainline_jobs.insight.steps import Course, progress_text, states_text
from mainline_jobs.insight.text import counted, either, ending_text, listed, moment, never_comes
from mainline_jobs.insight.typed_names import meant_filter, tidied
from mainline_jobs.store.reading import failures, fleet
from mainline_jobs.store.reading.lists import Place, Stretch

_STYLES = {"running": "cyan", "done": "green", "dead": "red", "retrying": "yellow", "blocked": "magenta"}


_LIST_DETAILS = """
If no job has a --kind or --tenant as you typed it, one name that differs only in case or spacing is used
instead. Commands that change jobs take only exact names.

--error takes a type such as TimeoutError, in any case, or as a traceback prints it. A job that called
sys.exit has the error Panic. A job that has reached a wait since its last error is listed without that error.

--search ignores case, and never matches a secret. Jobs whose idempotency key is exactly that text come first,
however old they are. No index serves a search, so it stops after 50,000 jobs or a fraction of a second. It
then prints, on standard error, the --before that goes on from there. The other filters apply first, so they
make it reach further.

Lists and searches leave out the error's text of a job with over 1,000 steps, or 100 kB of them. `show` has
it.

\b
--json prints a list of jobs, each with:
  id, kind, queue, tenant, state         The job.
  priority, unique_key, concurrency_key  As it was sent.
  attempt, crashes                       Its attempt's number, and how many
                                         crashes it has been in.
  sent_at, run_at, ready_at              When it was sent, is due, and
                                         became ready.
  started_at, changed_at                 When it last started and changed.
  worker                                 The id of the group that runs it.
  hold                                   What holds it back: time, parents,
                                         key, route or null.
  cancelled, cancelling                  Whether it was cancelled, and
                                         whether it is still to compensate.
  arguments                              The first 80 characters of its
                                         arguments.
  error_type, error                      Its latest error.
  signals, events                        What it waits for.
  signal                                 The first of those signals.
"""


@click.command("list", epilog=_LIST_DETAILS)
@click.option("--state", help=STATE_HELP)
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
    """List jobs, the latest to change first.

    With --search or --before, the latest to be sent comes first. A terminal of under 140 columns gets fewer
    columns.
    """
    for option, name in typed.items():
        if name == "":  # An unset shell variable must not widen a list that is piped into `retry`.
            raise click.UsageError(f"--{option} is empty. Give it a value, or leave it out.")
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
    # A cut id is useless, so in a narrow terminal we drop other columns instead.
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


_SHOW_DETAILS = """
Steps are listed in the order in which they began. A step's label is its name, with a number from its second
use: 'charge #2'. The label (timeout) is an asyncio timeout, and (cancel) is a cancel that came between two
steps. A step keeps its latest 25 failures.

\b
A step's state is one of:
  done, failed, timeout, cancelled  It ended so, and every later run gets
                                    the same value or error.
  waiting, retrying                 The job is suspended in it, or until its
                                    next try.
  unfinished                        It has failed, and runs again when the
                                    job next reaches it.
  rolled_back                       Its transaction was rolled back, and the
                                    job went on.
  abandoned                         The job's own code cancelled it, as an
                                    asyncio timeout does.
  left                              It has not ended, but the job is not
                                    waiting in it. The job is running or has
                                    ended, or a deploy removed the step.

Without --json, it prints the latest 200 steps and 200 failures, each step's last traceback, and steps' values
of up to 10 kB. It cuts a message or a result of over 100,000 characters.

A job keeps its latest 50 attempts. Each error is cut to 16 kB, with its traceback, before it is stored.

\b
--json prints all that is stored. It has the fields of `list` from id to cancelling, and:
  why                    The answer of `why`.
  args, kwargs, options  The message. A NaN is the string "NaN".
  unreadable             Why the message cannot be shown, or null.
  result                 The result, under value.
  attempts               Each attempt, with its traceback. One that ended in
                         a step's wait has the ending "suspended".
  parents, children      Up to 100 of each.
  course                 Its steps, its progress, the signals that it has
                         not taken, and how many jobs it called, by state.
  compensated            Whether it was cancelled and has compensated, so
                         that a retry would not resume it.
  audit                  The latest 20 actions that reached it.
"""


@click.command(epilog=_SHOW_DETAILS)
@click.argument("job")
@click.option(
    "--reveal", is_flag=True, help="Print secrets, which are otherwise masked. The audit records it."
)
@json_option
@app_option
def show(job: str, reveal: bool, as_json: bool) -> None:
    """Show a job's arguments, steps, attempts and tracebacks.

    JOB is the job's id. If the app has an encoder of its own, pass --app to decode the message. Without --app
    such a message cannot be masked, so only --reveal prints it, as it is stored.
    """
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
