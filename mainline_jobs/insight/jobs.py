"""Lists of jobs, and all that is known of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mainline_jobs.errors import MainlineError, OptionError, RoutingError, nearest
from mainline_jobs.insight import contents
from mainline_jobs.insight.contents import Contents
from mainline_jobs.insight.queues import QueueFacts, gather, recent_period
from mainline_jobs.insight.why import JobFacts, Why, explain_job
from mainline_jobs.model import MAX_BYTES
from mainline_jobs.options import check_state, job_id
from mainline_jobs.store import Database, control
from mainline_jobs.store.control import Scope
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import backlog, fleet, jobs
from mainline_jobs.store.reading.fleet import Settings
from mainline_jobs.store.reading.jobs import AttemptRow, JobRow, Relative

_SHOWN = 100_000  # Characters of a message or a result.
_RELATIVES = 100


class NoSuchJob(MainlineError):
    """No job has this id."""


@dataclass(frozen=True)
class ListedJob(JobRow):
    arguments: str
    error_type: str | None
    error: str | None


@dataclass(frozen=True)
class JobDetail(JobRow):
    why: Why
    args: list[Any] | None
    kwargs: dict[str, Any] | None
    options: dict[str, Any] | None
    unreadable: Contents | None  # The message, when those three cannot be had from it.
    result: Contents | None
    attempts: Sequence[AttemptRow]
    parents: Sequence[Relative]
    children: Sequence[Relative]


def list_jobs(
    database: Database, wanted: Filter, limit: int, before: tuple[datetime, str] | None = None
) -> list[ListedJob]:
    """The jobs that changed last. A filter that matches nothing because of a typo is an error."""
    check_filter(wanted)
    found = jobs.latest(database, wanted, limit, before)
    if not found:
        _check_name(database, "queue", wanted.queue)
        _check_name(database, "kind", wanted.kind)
    glimpses = {glimpse.id: glimpse for glimpse in jobs.glimpses(database, [job.id for job in found])}
    return [
        ListedJob(
            **vars(job),
            arguments=contents.signature(seen.message),
            error_type=seen.error_type,
            error=seen.error,
        )
        for job in found
        if (seen := glimpses.get(job.id))
    ]


def check_filter(wanted: Filter) -> None:
    check_state(wanted.state)
    for name in filter(None, (wanted.queue, wanted.kind, wanted.error)):
        if not name.isprintable():
            raise OptionError(f"{name!r} cannot be the name of a queue, a kind or an error.")


def _check_name(database: Database, scope: Scope, name: str | None) -> None:
    known = control.declared(database, scope)
    if name is not None and name not in known and not control.in_use(database, scope, name):
        raise RoutingError(f"{scope} {name!r} is not declared, and no job has it.{nearest(name, known)}")


def find_job(database: Database, id: str) -> JobRow:
    if found := jobs.by_id(database, [job_id(id)]):
        return found[0]
    raise NoSuchJob(f"there is no job {job_id(id)}. It was never sent, was discarded, or finished long ago.")


def why_job(database: Database, job: JobRow) -> Why:
    ready, blocked = job.state == "ready", job.hold == "parents"
    queues = gather(database, recent_period(database) if ready else None, job.queue, count=False)
    parents = jobs.parents(database, [job.id], _RELATIVES) if blocked else []
    facts = JobFacts(
        job,
        queue=queues.get(job.queue)
        or QueueFacts(Settings(job.queue), routes={route.kind: route for route in fleet.routes(database)}),
        ahead=backlog.ahead_of(database, job.queue, job.priority, job.run_at) if ready else {},
        last_attempt=next(reversed(jobs.attempts(database, job.id)), None),
        parents=[parent for parent in parents if parent.state != "done"],
        unmet_parents=jobs.unmet_parents(database, job.id) if blocked else 0,
        key_holder=jobs.key_holder(database, job) if ready and job.concurrency_key is not None else None,
        now=fleet.now(database),
    )
    return explain_job(facts)


def show_job(database: Database, id: str, *, whole: bool = False) -> JobDetail:
    """A long message or result is cut, unless the `whole` is asked for."""
    job = find_job(database, id)
    stored = jobs.contents(database, job.id, 2 * MAX_BYTES if whole else _SHOWN)
    message, result = (contents.parse(part) if part else None for part in stored)
    parts = contents.call(message) if message else None
    if parts is None and (message is None or message.problem is None):
        message = Contents(
            problem="Not a Dramatiq message.", beginning=stored[0].text[:2000] if stored[0] else ""
        )
    args, kwargs, options = parts or (None, None, None)
    return JobDetail(
        **vars(job),
        why=why_job(database, job),
        args=args,
        kwargs=kwargs,
        options=options,
        unreadable=None if parts else message,
        result=result,
        attempts=jobs.attempts(database, job.id),
        parents=jobs.parents(database, [job.id], _RELATIVES),
        children=jobs.children(database, [job.id], _RELATIVES),
    )
