"""The commands that change a running system."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import click

from mainline_jobs.cli.app import F, app_name, app_option, load_broker, open_database
from mainline_jobs.cli.naming import as_launched
from mainline_jobs.cli.orders import ask_and_give, give
from mainline_jobs.control import Control
from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError
from mainline_jobs.insight.changes import cancel_text, plan_retry, retry_caveat
from mainline_jobs.insight.lists import filter_from
from mainline_jobs.insight.text import counted, printable
from mainline_jobs.options import job_id
from mainline_jobs.orders.jobs import offer_retry_from
from mainline_jobs.orders.settings import SCOPES, Pause, Resume, SetBudget, SetTenantLimit
from mainline_jobs.routing import Registry
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import Database
from mainline_jobs.store.control import Scope
from mainline_jobs.store.reading.jobs import by_id
from mainline_jobs.store.reading.step_waits import cancel_reach

T = TypeVar("T")


def _with_names(act: Callable[[Database, Registry | None], T]) -> T:
    """Import the app only for a name that no worker has published, such as the next deploy's queue."""
    database = open_database()
    try:
        return act(database, None)
    except RoutingError as unknown:
        if app_name() is None:
            raise
        try:
            registry = load_broker().registry
        except ConfigurationError:
            raise unknown from None
    return act(database, registry)


def _control(act: Callable[[Control], T]) -> T:
    return _with_names(lambda database, registry: act(Control(database, registry)))


def _give(order: Pause | Resume | SetBudget | SetTenantLimit) -> None:
    _with_names(lambda database, registry: give(database, replace(order, registry=registry)))


def _one_of(queue: str | None, kind: str | None, tenant: str | None, limit: str | None) -> tuple[Scope, str]:
    given = zip(SCOPES, (queue, kind, tenant, limit), strict=True)
    if len(named := [(scope, name) for scope, name in given if name is not None]) != 1:
        raise OptionError("give exactly one of a queue, --kind, --tenant and --limit.")
    return named[0]


def _choosing_jobs(command: F) -> F:
    for decorate in (
        app_option,
        click.option("--state", help="Only jobs in this state."),
        click.option("--tenant", help="Only this tenant's jobs."),
        click.option("--kind", help="Only jobs of this kind."),
        click.option("--queue", help="Only jobs in this queue."),
        click.argument("jobs", nargs=-1, metavar="[JOB]..."),
    ):
        command = decorate(command)
    return command


def _change(
    verb: str, applies_to: str, change: Callable[..., int], jobs: tuple[str, ...], **chosen: object
) -> None:
    count = _control(lambda control: change(control, *jobs, **chosen))
    click.echo(f"{verb} {counted(count, 'job')}.")
    _check_all_changed(jobs, count, applies_to)


def _check_all_changed(jobs: tuple[str, ...], count: int, applies_to: str) -> None:
    named = list({job_id(job) for job in jobs})
    if count < len(named):
        states = Counter(job.state for job in by_id(open_database(), named))
        states["not found"] = len(named) - states.total()
        now = ", ".join(f"{number:,} {state}" for state, number in sorted(states.items()) if number)
        raise click.ClickException(
            f"Of the jobs named, {len(named) - count} did not match a job that is {applies_to}. Now: {now}."
        )


@click.command()
@_choosing_jobs
@click.option(
    "--from",
    "from_step",
    metavar="STEP",
    help="Have one job forget this step and the later ones. Write it as `show` does: charge, or 'charge #2'.",
)
@click.option("--yes", is_flag=True, help="With --from, do not ask before steps that were done run again.")
def retry(jobs: tuple[str, ...], from_step: str | None, yes: bool, **chosen: str | None) -> None:
    """Give dead or cancelled jobs another attempt, or run retrying ones now.

    A scheduled job runs now only if it is named, or with --state scheduled.
    """
    if from_step is not None:
        if len(jobs) != 1 or any(value is not None for value in chosen.values()):
            raise click.UsageError("--from is for one job. Give its id, and no filter.")
        _retry_from(jobs[0], from_step, yes)
        return
    caveat = retry_caveat(open_database(), jobs[0]) if len(jobs) == 1 else None
    _change("Retried", "dead, cancelled, scheduled or retrying", Control.retry, jobs, **chosen)
    if caveat:
        click.echo(printable(as_launched(caveat)))


def _retry_from(job: str, step: str, yes: bool) -> None:
    database = open_database()
    plan = plan_retry(database, job, step)
    click.echo(f"The job forgets {counted(len(plan.again), 'step')}, and nothing is undone. When reached:")
    for line in [*(f"  {label}: {what}" for label, what in plan.again), *plan.notes]:
        click.echo(printable(line))
    ask_and_give(database, offer_retry_from(plan), yes)


@click.command()
@_choosing_jobs
def cancel(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Cancel waiting jobs, and interrupt running ones. A job with steps runs on, to compensate."""
    database = open_database()
    named = [job.id for job in by_id(database, list(map(job_id, jobs)))] if jobs else None
    reach = cancel_reach(database, replace(filter_from(chosen), ids=named))
    change: Callable[..., int] = Control.cancel
    count = _control(lambda control: change(control, *jobs, **chosen))
    click.echo(as_launched(cancel_text(count, reach)))
    _check_all_changed(jobs, count + reach.cancelling, "waiting or running")


@click.command()
@_choosing_jobs
def discard(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Delete jobs that are not running, for good."""
    if not jobs and chosen["state"] is None:
        raise click.UsageError("Discarding cannot be undone, so name the jobs, or say which with --state.")
    _change("Discarded", "not running", Control.discard, jobs, **chosen)


@click.command()
@_choosing_jobs
@click.option("--to", required=True, metavar="QUEUE", help="The queue to put them in.")
def move(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Put waiting or dead jobs in another queue."""
    _change("Moved", "waiting or dead in another queue", Control.move, jobs, **chosen)


def _pause_end(ctx: click.Context, option: click.Parameter, given: str | None) -> datetime | timedelta | None:
    if given is None:
        return None
    with suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", given):
            return timedelta(seconds=float(span[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[span[2][0]])
        if (time := datetime.fromisoformat(given)).tzinfo and time > datetime.now(UTC):
            return time
    raise click.BadParameter(
        "Give a span, such as 30s, 10m, 2h or 1d, or a time to come with a timezone: 2030-01-31T02:00Z."
    )


@click.command()
@click.argument("queue", required=False)
@click.option("--kind", help="Pause this kind, in whichever queue.")
@click.option("--tenant", help="Pause this tenant, in every queue.")
@click.option("--limit", help="Pause every kind that shares this named limit.")
@click.option(
    "--until", callback=_pause_end, metavar="WHEN", help="End by itself: 10m, or 2030-01-31T02:00Z."
)
@app_option
def pause(
    queue: str | None,
    kind: str | None,
    tenant: str | None,
    limit: str | None,
    until: datetime | timedelta | None,
) -> None:
    """Start no more jobs of QUEUE, until it is resumed. A pause never shortens one that is in force."""
    _give(Pause(*_one_of(queue, kind, tenant, limit), shown=None, until=until))


@click.command()
@click.argument("queue", required=False)
@click.option("--kind", help="Resume this kind.")
@click.option("--tenant", help="Resume this tenant.")
@click.option("--limit", help="Resume this named limit.")
@app_option
def resume(queue: str | None, kind: str | None, tenant: str | None, limit: str | None) -> None:
    """Undo a pause."""
    _give(Resume(*_one_of(queue, kind, tenant, limit), shown=None))


@click.command("tenant-limit")
@click.argument("queue")
@click.argument("tenant")
@click.argument("jobs", type=int, required=False)
@click.option("--reset", is_flag=True, help="Go back to the queue's tenant_limit.")
@app_option
def tenant_limit(queue: str, tenant: str, jobs: int | None, reset: bool) -> None:
    """Let TENANT run so many JOBS at once in QUEUE, in place of its tenant_limit. `status` lists them."""
    if reset == (jobs is not None):
        raise click.UsageError("Give either JOBS or --reset.")
    _give(SetTenantLimit(check_key("tenant", tenant), shown=None, queue=queue, jobs=jobs))


@click.command()
@click.argument("queue")
@click.argument("threads", type=int, required=False)
@click.option("--reset", is_flag=True, help="Go back to the registry's budget.")
@app_option
def budget(queue: str, threads: int | None, reset: bool) -> None:
    """Override QUEUE's budget in every worker, until it is reset."""
    if reset == (threads is not None):
        raise click.UsageError("Give either THREADS or --reset.")
    _give(SetBudget(queue, shown=None, threads=threads))
