"""`schedules`: the declared and the stored ones, and pausing, resuming or removing a stored one."""

import click

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.orders import give
from mainline_jobs.cli.output import TextTable, console, json_option, print_json, text
from mainline_jobs.errors import OptionError
from mainline_jobs.insight.text import clock_time
from mainline_jobs.insight.typing_slips import meant
from mainline_jobs.orders.schedules import SwitchSchedule
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import audit
from mainline_jobs.store import schedules as stored
from mainline_jobs.store.reading.schedules import ScheduleRow, read_schedules


def _checked(_: click.Context, option: click.Parameter, value: str | None) -> str | None:
    return None if value is None else check_key(option.opts[0], value)


@click.command()
@click.option("--kind", callback=_checked, help="Only this kind's.")
@click.option("--tenant", callback=_checked, help="Only this tenant's.")
@click.option("--search", callback=_checked, metavar="TEXT", help="Only those with this in their name.")
@click.option("--failing", is_flag=True, help="Only those whose next tick cannot be sent.")
@click.option("--paused", is_flag=True, help="Only the stored ones that are paused themselves.")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=100, show_default=True, help="The most to show."
)
@click.option("--pause", callback=_checked, metavar="NAME", help="Pause this stored schedule instead.")
@click.option("--resume", callback=_checked, metavar="NAME", help="Resume this stored schedule instead.")
@click.option("--remove", callback=_checked, metavar="NAME", help="Remove this stored schedule instead.")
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
    """List the schedules, with their last and next ticks."""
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
