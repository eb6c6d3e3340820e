"""`status`: every queue at a glance."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from mainline_jobs.cli.app import app_option, open_database
from mainline_jobs.cli.naming import as_launched
from mainline_jobs.cli.output import TextTable, console, duration, json_option, print_json, text
from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.insight.limits import tenants_named
from mainline_jobs.insight.status import QueueStatus, Status, read_status
from mainline_jobs.insight.text import counted, figure, listed, moment
from mainline_jobs.store import Database

_PAUSE = 2.0
_NEEDS_ATTENTION = 3  # 1 is an error, and 2 a mistake in the command line.
_SHOWN_IF_ANY = ("scheduled", "blocked", "retrying", "done", "cancelled")


@click.command()
@click.option("--watch", is_flag=True, help="Refresh until interrupted. With --json, print a line each time.")
@click.option("--check", is_flag=True, help="Exit with 3 if a queue or a schedule needs attention now.")
@json_option
@app_option
def status(watch: bool, check: bool, as_json: bool) -> None:
    """Show each queue's threads, workers, jobs, waits and errors."""
    if watch and check:
        raise click.UsageError("--watch never ends, so it cannot be used with --check.")
    database = open_database()
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(database, as_json)
        return
    found = read_status(database)
    if as_json:
        print_json(found)
    else:
        console().print(_report(found))
    if check and (found.stalled_schedules or any(queue.needs_attention for queue in found.queues)):
        sys.exit(_NEEDS_ATTENTION)


def _watch(database: Database, as_json: bool) -> None:
    out = console()
    if out.is_terminal and not as_json:
        with Live(console=out, auto_refresh=False) as live:
            for found in _readings(database):
                live.update(_report(found) if isinstance(found, Status) else text(found, "red"), refresh=True)
    for found in _readings(database):
        if not isinstance(found, Status):
            click.echo(found, err=True)
        elif as_json:
            print_json(found, indent=None)
        else:
            out.print(_report(found), "")


def _readings(database: Database) -> Iterator[Status | DatabaseUnavailable]:
    while True:
        try:
            yield read_status(database)
        except DatabaseUnavailable as error:
            yield error  # An outage is when someone is watching.
        time.sleep(_PAUSE)


def _report(found: Status) -> RenderableType:
    if not found.queues:
        return text(
            as_launched("There are no queues yet. Start a worker: `mainline-jobs worker --app MODULE`.")
        )
    others = [state for state in _SHOWN_IF_ANY if any(queue.jobs[state] for queue in found.queues)]
    parts: list[RenderableType] = [_queues(found, ["ready", *others, "dead"]), ""]
    if others and (out := console()).measure(parts[0]).maximum >= out.width:
        overflow = TextTable("Queue", *(f">{state.title()}" for state in others))
        for queue in found.queues:
            if any(queue.jobs[state] for state in others):
                overflow.add(queue.name, *_counts(queue, others))
        parts = [_queues(found, ["ready", "dead"]), "", overflow, ""]
    parts += [note for queue in found.queues for note in _notes(queue)]
    parts += _limits_and_pauses(found)
    for one in found.stalled_schedules:
        doctor = as_launched("`mainline-jobs doctor`")
        note = f"{counted(one.schedules, 'schedule')} of {one.kind} cannot tick: see {doctor}."
        parts.append(text(note, "red"))
    footer = (
        f"{counted(found.workers, 'worker')} at {moment(found.at)}. "
        f"Rates cover the last {duration(found.at - found.rates_since)}, "
        f"done jobs and missed waits the last {duration(found.at - found.history_since)}."
    )
    return Group(*parts, text(footer, "dim"))


def _limits_and_pauses(found: Status) -> Iterator[Text]:
    for limit in found.limits:
        yield text(f"{limit.text[0].upper()}{limit.text[1:]}.")
    if own := [f"{one.tenant} ({one.most:,} in {one.queue})" for one in found.tenant_limits]:
        yield text(f"Tenants with limits of their own: {listed(own, 10)}.")
    ends = {(end.scope, end.name): f" (until {moment(end.until)})" for end in found.pause_ends}
    limits = [limit.name for limit in found.limits if limit.paused]
    for scope, names in (("kind", found.paused_kinds), ("tenant", found.paused_tenants), ("limit", limits)):
        if shown := [name + ends.get((scope, name), "") for name in names]:
            yield text(f"Paused {scope}s: {listed(shown, 10)}.", "yellow")
    if found.paused_schedules:
        lists = as_launched("`mainline-jobs schedules --paused` lists them.")
        yield text(f"Paused schedules: {found.paused_schedules:,}. {lists}", "yellow")


def _queues(found: Status, states: list[str]) -> TextTable:
    headings = ["Threads", "Workers", *map(str.title, states), "Oldest", "Done/min", "Errors"]
    table = TextTable("Queue", *(f">{heading}" for heading in headings))
    for queue in found.queues:
        late = any(miss.ongoing for miss in queue.misses)
        table.add(
            text(queue.name, "bold red" if queue.needs_attention else ""),
            f"{queue.threads_in_use}/{queue.threads or queue.budget or 0}",
            text(queue.workers, "" if queue.workers else "red"),
            *_counts(queue, states),
            text(duration(queue.oldest_ready_age), "red" if late else ""),
            figure(queue.done_per_minute),
            None if queue.error_rate is None else f"{figure(queue.error_rate * 100)}%",
        )
    return table


def _counts(queue: QueueStatus, states: list[str]) -> list[Text]:
    return [text(f"{queue.jobs[state]:,}", "" if queue.jobs[state] else "dim") for state in states]


def _notes(queue: QueueStatus) -> Iterator[Text]:
    for miss in queue.misses:
        yield text(f"{queue.name} {miss.text}.", "red" if miss.ongoing else "yellow")
    if (
        queue.paused
        or queue.needs_attention
        or (queue.jobs["ready"] and queue.why.reason != "ready")
        or queue.why.reason in ("batch", "debounce")
    ):
        yield text(f"{queue.name}: {queue.why.text}.")
    if queue.held_by_tenants and queue.why.reason not in ("budget_full", "fleet_limit"):
        yield text(f"{queue.name} is running jobs for {tenants_named(queue.held_by_tenants)}.")
    yield from (text(f"{queue.name}: {as_launched(note)}.") for note in queue.notes)
    if queue.threads_stuck:
        yield text(
            f"{queue.name} has {counted(queue.threads_stuck, 'job')} stuck past the time limit.", "red"
        )
    if queue.overridden:
        yield text(f"{queue.name} has its budget overridden to {queue.budget}, from {queue.declared_budget}.")
