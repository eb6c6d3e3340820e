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
from mainline_jobs.cli.output import STATE_HELP
from mainline_jobs.control import Control
from mainline_jobs.errors import ConfigurationError, OptionError, RoutingError
from mainline_jobs.insight.changes import cancel_text, plan_retry, retry_caveat
from mainline_jobs.insight.lists import filter_from
from mainline_jobs.insight.text import counted, printable
from mainline_jobs.insight.typed_names import meant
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

_CHOOSING_JOBS = """
Choose jobs by their ids, by filters, or by both together. The command passes over jobs that it does not apply
to, and exits with 1 if you named one of those by its id.

A filter works through its jobs a thousand at a time. To stop a large backlog at once, pause it first.
"""


def _with_registry_if_needed(act: Callable[[Database, Registry | None], T]) -> T:
    """Run `act` without the app. If it meets a name that no worker has published, try again with the app.

    That lets an operator pause a queue which only the next deploy declares.
    """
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
    return _with_registry_if_needed(lambda database, registry: act(Control(database, registry)))


def _give(order: Pause | Resume | SetBudget | SetTenantLimit) -> None:
    _with_registry_if_needed(lambda database, registry: give(database, replace(order, registry=registry)))


def _one_of(queue: str | None, kind: str | None, tenant: str | None, limit: str | None) -> tuple[Scope, str]:
    given = zip(SCOPES, (queue, kind, tenant, limit), strict=True)
    if len(named := [(scope, name) for scope, name in given if name is not None]) != 1:
        raise OptionError("give exactly one of a queue, --kind, --tenant and --limit.")
    return named[0]


def _job_filter_options(command: F) -> F:
    for decorate in (
        app_option,
        click.option("--state", help=STATE_HELP),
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
    _check_all_changed(jobs, count, applies_to, chosen["tenant"])


def _suggest_tenant(typed: object) -> None:
    """Say if `list` would have read this tenant as another, since a change takes only the exact name."""
    if isinstance(typed, str) and (alike := meant(open_database(), "tenant", typed)) not in (typed, None):
        click.echo(printable(f"No job has the tenant {typed!r}. Did you mean {alike!r}?"), err=True)


def _check_all_changed(jobs: tuple[str, ...], count: int, applies_to: str, tenant: object) -> None:
    """Fail if the command passed over a job that was named by its id."""
    if not count:
        _suggest_tenant(tenant)
    named = list({job_id(job) for job in jobs})
    if count < len(named):
        states = Counter(job.state for job in by_id(open_database(), named))
        states["not found"] = len(named) - states.total()
        now = ", ".join(f"{number:,} {state}" for state, number in sorted(states.items()) if number)
        raise click.ClickException(
            f"Of the jobs named, {len(named) - count} did not match a job that is {applies_to}. Now: {now}."
        )


_RETRY_DETAILS = """
A job that was cancelled before it was due goes back to its time. A job that died of its max_age runs all the
same. A retry also frees a stuck job that `doctor` reports.

With --from, the command lists the steps that will run again, and asks first if any of them was done. It does
nothing, and exits with 1, if the job changes while it asks. It works on a waiting job too, but not on one
that is running or done.
"""


@click.command(epilog=_CHOOSING_JOBS + _RETRY_DETAILS)
@_job_filter_options
@click.option(
    "--from",
    "from_step",
    metavar="STEP",
    help="Have one job forget this step and the later ones. Write it as `show` does: charge, or 'charge #2'.",
)
@click.option("--yes", is_flag=True, help="With --from, do not ask before steps that were done run again.")
def retry(jobs: tuple[str, ...], from_step: str | None, yes: bool, **chosen: str | None) -> None:
    """Run dead, cancelled or retrying jobs again now.

    Each JOB is a job's id. A scheduled job runs now only if you name it, or give --state scheduled.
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


@click.command(epilog=_CHOOSING_JOBS)
@_job_filter_options
def cancel(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Cancel waiting jobs, and interrupt running ones.

    Each JOB is a job's id. A job that has steps runs on, so that it can compensate. It needs a worker and an
    unpaused queue to do that.
    """
    database = open_database()
    named = [job.id for job in by_id(database, list(map(job_id, jobs)))] if jobs else None
    reach = cancel_reach(database, replace(filter_from(chosen), ids=named))
    change: Callable[..., int] = Control.cancel
    count = _control(lambda control: change(control, *jobs, **chosen))
    click.echo(as_launched(cancel_text(count, reach)))
    _check_all_changed(jobs, count + reach.cancelling, "waiting or running", chosen["tenant"])


@click.command(epilog=_CHOOSING_JOBS)
@_job_filter_options
def discard(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Delete jobs that are not running.

    Each JOB is a job's id. This cannot be undone, so it needs ids or --state.
    """
    if not jobs and chosen["state"] is None:
        raise click.UsageError("Discarding cannot be undone, so name the jobs, or say which with --state.")
    _change("Discarded", "not running", Control.discard, jobs, **chosen)


@click.command(epilog=_CHOOSING_JOBS)
@_job_filter_options
@click.option("--to", required=True, metavar="QUEUE", help="The declared queue to put them in.")
def move(jobs: tuple[str, ...], **chosen: str | None) -> None:
    """Put waiting, dead or cancelled jobs in another queue.

    Each JOB is a job's id.
    """
    _change("Moved", "waiting or dead in another queue", Control.move, jobs, **chosen)


def _parse_until(
    ctx: click.Context, option: click.Parameter, given: str | None
) -> datetime | timedelta | None:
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


_PAUSE_DETAILS = """
A new pause never shortens one that is in force: to shorten a pause, resume first. If there is nothing to
change, the command says so and exits with 0.
"""


@click.command(epilog=_PAUSE_DETAILS)
@click.argument("queue", required=False)
@click.option("--kind", help="Pause this kind, in whichever queue.")
@click.option("--tenant", help="Pause this tenant, in every queue.")
@click.option("--limit", help="Pause every kind that shares this named limit.")
@click.option(
    "--until",
    callback=_parse_until,
    metavar="WHEN",
    help="End the pause after 30s, 10m, 2h or 1d, or at a time such as 2030-01-31T02:00Z.",
)
@app_option
def pause(
    queue: str | None,
    kind: str | None,
    tenant: str | None,
    limit: str | None,
    until: datetime | timedelta | None,
) -> None:
    """Start no more jobs of a queue, kind, tenant or named limit.

    Give QUEUE, or one of --kind, --tenant and --limit. Running jobs finish, and sends still work. The pause
    lasts until `resume`, or until --until.
    """
    _give(Pause(*_one_of(queue, kind, tenant, limit), shown=None, until=until))


@click.command()
@click.argument("queue", required=False)
@click.option("--kind", help="Resume this kind.")
@click.option("--tenant", help="Resume this tenant.")
@click.option("--limit", help="Resume this named limit.")
@app_option
def resume(queue: str | None, kind: str | None, tenant: str | None, limit: str | None) -> None:
    """End a pause.

    Give QUEUE, or one of --kind, --tenant and --limit. If it was not paused, the command says so and exits
    with 0.
    """
    _give(Resume(*_one_of(queue, kind, tenant, limit), shown=None))


@click.command("tenant-limit")
@click.argument("queue")
@click.argument("tenant")
@click.argument("jobs", type=int, required=False)
@click.option("--reset", is_flag=True, help="Go back to the queue's tenant_limit.")
@app_option
def tenant_limit(queue: str, tenant: str, jobs: int | None, reset: bool) -> None:
    """Give one tenant its own limit in a queue.

    TENANT may then run JOBS jobs at once in QUEUE, across all workers, whatever the queue's tenant_limit is.
    `status` lists these limits.
    """
    if reset == (jobs is not None):
        raise click.UsageError("Give either JOBS or --reset.")
    _give(SetTenantLimit(check_key("tenant", tenant), shown=None, queue=queue, jobs=jobs))


@click.command()
@click.argument("queue")
@click.argument("threads", type=int, required=False)
@click.option("--reset", is_flag=True, help="Go back to the registry's budget.")
@app_option
def budget(queue: str, threads: int | None, reset: bool) -> None:
    """Override a queue's budget until it is reset.

    Each worker of QUEUE then runs up to THREADS jobs at once, from 1 to 10,000. If you lower it, running jobs
    finish. A worker under the `dramatiq` command cannot go above the threads that it started with.
    """
    if reset == (threads is not None):
        raise click.UsageError("Give either THREADS or --reset.")
    _give(SetBudget(queue, shown=None, threads=threads))
