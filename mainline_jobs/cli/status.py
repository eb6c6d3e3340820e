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

_REFRESH_SECONDS = 2.0
_NEEDS_ATTENTION = 3  # 1 is an error, and 2 a mistake in the command line.
_SHOWN_IF_ANY = ("scheduled", "blocked", "retrying", "done", "cancelled")


_STATUS_DETAILS = """
\b
The columns:
  Threads     Those in use, of the budgets of all of the queue's workers.
              More can be in use, since jobs keep their threads when a
              budget is lowered or a worker stops. With no worker, it shows
              one worker's budget.
  Workers     Those that are live or silent, and not stopping.
  Ready, ...  The jobs in each state. Done covers the last hour. A job that
              waits in a step is scheduled, or blocked if it waits only for
              jobs that it called.
  Oldest      How long the oldest ready job has waited.
  Done/min    Over the last five minutes, or since the first worker of that
              time started.
  Errors      The share of attempts in that time that failed or crashed.

A queue needs attention if it is missing its max_wait now, is held up by an unknown kind, or has a worker that
cannot claim or a stuck thread. It also does if it has no worker, but has ready jobs or jobs that the last
worker left running. A schedule needs attention if it cannot tick.

\b
--json prints:
  at                            When it was read.
  history_since, rates_since    Where the hour and the five minutes begin.
                                They are shorter just after a first start or
                                an upgrade.
  workers                       How many processes there are.
  paused_kinds, paused_tenants  Their names.
  pause_ends                    When each timed pause ends.
  limits                        Each named limit's kinds and use.
  tenant_limits                 Tenants' own limits.
  paused_schedules              How many stored schedules are paused.
  stalled_schedules             The schedules that cannot tick, by kind.
  queues                        A list, with the fields below.

\b
Each queue has:
  name, fair, max_wait              As declared.
  fleet_limit, tenant_limit         As declared.
  budget, declared_budget           In force, and as declared.
  overridden, paused                What operators have changed.
  workers, threads, threads_in_use  As in the table.
  threads_stopping, threads_stuck   Those of stopping workers, and those
                                    past a time limit.
  left_running                      Jobs that a killed worker left.
  held_by, held_by_tenants          The threads in use, by kind and by
                                    tenant.
  awaited_by_tenants                The ready jobs of the ten tenants with
                                    the most.
  jobs, oldest_ready_age            As in the table.
  done_per_minute, error_rate       As in the table.
  why, needs_attention, notes       The answer of `why QUEUE`, what --check
                                    tests, and other notes.
  misses, missed                    About five missed waits, and the first
                                    of them.

\b
Each missed wait has:
  kind, tenant, text         Whose wait it was, and the note about it.
  ongoing, waited, ended_at  Whether it goes on, its length and its end.
  causes                     Each with a reason and its share, the largest
                             first. For threads and fleet_limit there is one
                             for each kind that ran, with its tenants.
                             limit_paused and shared_limit name their limit.
                             Past the first 30 waits in all, only each
                             queue's first has causes.
  held_by                    Each kind's share of the threads in use during
                             the wait, or now if it goes on. They need not
                             have been in the way.
"""


@click.command(epilog=_STATUS_DETAILS)
@click.option(
    "--watch",
    is_flag=True,
    help="Refresh every 2 s, also through an outage. With --json, print a line each time.",
)
@click.option("--check", is_flag=True, help="Exit with 3 if a queue or a schedule needs attention now.")
@json_option
@app_option
def status(watch: bool, check: bool, as_json: bool) -> None:
    """Show each queue's threads, workers, jobs, waits and errors.

    Notes under the table say what holds up each queue, which jobs missed its max_wait, and what operators
    have changed.
    """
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
            yield error  # Keep going, since people watch most closely during an outage.
        time.sleep(_REFRESH_SECONDS)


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
