"""`schedules`: the declared and the stored ones, and pausing, resuming or removing a stored one."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.orders import give
from mainline_jobs.cli.output import TextTable, console, json_option, print_json, text
from mainline_jobs.errors import OptionError
from mainline_jobs.insight.text import clock_time
from mainline_jobs.insight.typed_names import meant
from mainline_jobs.orders.schedules import SwitchSchedule
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import audit
from mainline_jobs.store import schedules as stored
from mainline_jobs.store.reading.schedules import ScheduleRow, read_schedules


def _checked(_: click.Context, option: click.Parameter, value: str | None) -> str | None:
    return None if value is None else check_key(option.opts[0], value)


_SCHEDULES_DETAILS = """
\b
--json prints a list of schedules, each with:
  name, stored                     Its name, and whether the app stored it.
                                   A declared schedule is named after its
                                   kind.
  kind, queue, tenant              Its jobs'. The queue is null if no worker
                                   routes the kind.
  cron, timezone, every            When it ticks.
  catch_up, overlap                Its options.
  next_tick                        When it ticks next.
  last_tick, last_job, last_state  Its latest tick, with that job's id and
                                   state.
  ran_tick, ran_job, ran_state     The same for the latest tick that is
                                   known to have run.
  paused                           Which of the schedule, its queue, its
                                   kind and its tenant are paused.
  paused_at                        When the schedule itself was paused.
  error                            Why its next tick cannot be sent, or
                                   null.
"""


@click.command(epilog=_SCHEDULES_DETAILS)
@click.option("--kind", callback=_checked, help="Only this kind's schedules.")
@click.option("--tenant", callback=_checked, help="Only this tenant's schedules.")
@click.option("--search", callback=_checked, metavar="TEXT", help="Only those whose name contains TEXT.")
@click.option("--failing", is_flag=True, help="Only those whose next tick cannot be sent.")
@click.option("--paused", is_flag=True, help="Only stored ones that were paused by name.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    default=100,
    show_default=True,
    help="The most schedules to show.",
)
@click.option("--pause", callback=_checked, metavar="NAME", help="Pause this stored schedule.")
@click.option("--resume", callback=_checked, metavar="NAME", help="Resume this stored schedule.")
@click.option("--remove", callback=_checked, metavar="NAME", help="Remove this stored schedule.")
@json_option
@app_option
def schedules(
    kind: str | None,
    tenant: str | None,
    search: str | None,
    failing: bool,
    paused: bool,
    limit: int,
    pause: str | None,
    resume: str | None,
    remove: str | None,
    as_json: bool,
) -> None:
    """List the schedules, or pause, resume or remove a stored one.

    The list has both the schedules that actors declare and those that the app has stored, with their last and
    next ticks. --pause, --resume and --remove each take one name, and no other option.
    """
    narrowed = bool(kind or tenant or search or failing or paused)
    changes = [name for name in (pause, resume, remove) if name is not None]
    if changes and (changes[1:] or narrowed or as_json):
        raise click.UsageError(
            "--pause, --resume and --remove take one schedule's name, and no other option."
        )
    database = open_database()
    if pause or resume:
        give(database, SwitchSchedule(changes[0], pausing=pause is not None))
        return
    if remove is not None:
        entry = audit.entry("remove schedule", name=remove, tenant=audit.tenant_of_schedule(database, remove))
        if not stored.run(stored.delete(remove), audit.recording(database.query, entry)):
            raise OptionError(
                f"there is no stored schedule {remove!r}. `mainline-jobs schedules` lists them; "
                "a declared one is removed in the code."
            )
        console().print(text(f"Removed the schedule {remove}."))
        return
    kind, tenant = meant(database, "kind", kind), meant(database, "tenant", tenant)
    rows = read_schedules(
        database, limit + 1, kind=kind, tenant=tenant, search=search, failing=failing, paused=paused
    )
    if as_json:
        print_json(rows[:limit])
    elif rows:
        table = TextTable("Name", "Kind", "Tenant", "Queue", "When", "Last ran", "Its job", "Next", "Note")
        for row in rows[:limit]:
            when = f"{row.cron} {row.timezone}" if row.cron else f"every {row.every:.12g} s"
            ran = clock_time(row.ran_tick, row.timezone) if row.ran_tick else None
            coming = "paused" if row.paused else clock_time(row.next_tick, row.timezone)
            table.add(row.name, row.kind, row.tenant, row.queue, when, ran, row.ran_state, coming, _note(row))
        console().print(table)
    else:
        click.echo("No schedule matches." if narrowed else "There are no schedules.")
    if len(rows) > limit:
        click.echo(f"There are more than these {limit:,}. Raise --limit, or narrow the list.", err=True)


def _note(row: ScheduleRow) -> str:
    if row.error:
        return row.error
    if row.queue is None:
        return "no worker knows its kind"
    if row.paused:
        return ", ".join(f"{scope} paused" for scope in row.paused)
    return f"its latest job is {row.last_state}" if row.last_state and row.last_tick != row.ran_tick else ""
