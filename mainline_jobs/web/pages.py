"""The pages. Each reads through `insight`, and changes nothing."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from mainline_jobs.errors import NoSuchJob, OptionError
from mainline_jobs.insight.changes import plan_retry
from mainline_jobs.insight.failures import read_failures
from mainline_jobs.insight.jobs import find_job, show_job
from mainline_jobs.insight.lists import Page, filter_from, read_page
from mainline_jobs.insight.queues import gather
from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.insight.typed_names import meant_filter, read_meant, tidied
from mainline_jobs.insight.workflow import read_workflow
from mainline_jobs.model import STATES
from mainline_jobs.options import job_id
from mainline_jobs.orders.jobs import Verb, offer_for_jobs
from mainline_jobs.orders.order import Offer
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import fleet, transactions
from mainline_jobs.store.reading.failures import FailureGroup
from mainline_jobs.store.reading.listening import read_listening
from mainline_jobs.store.reading.lists import Place, Stretch
from mainline_jobs.store.reading.schedules import read_schedules
from mainline_jobs.web import charts, fields, graph

blueprint = Blueprint("pages", __name__)

_PAGE = 50
_LONGEST = timedelta(days=366).total_seconds()
_MOST_PAGES = 1_000_000
_APPLIES_TO: dict[Verb, tuple[str, ...]] = {
    "retry": ("dead", "cancelled", "retrying"),
    "cancel": ("ready", "scheduled", "retrying", "blocked", "running"),
}


def database() -> Database:
    found: Database = current_app.extensions["database"]
    return found


@blueprint.get("/")
def overview() -> str:
    status = read_status(database())
    return render_template("overview.html", status=status, now=status.at)


@blueprint.get("/timeline")
def timeline() -> ResponseReturnValue:
    span = fields.bounded(request.args, "span", float, 0.001, _LONGEST, "seconds, up to a year")
    until = fields.bounded(request.args, "until", float, 1, fields.LATEST.timestamp(), "seconds since 1970")
    now = fleet.now(database())
    if until is not None and until > now.timestamp():
        # A time in the future is replaced by now, so that the URL shows the same period whenever it is
        # opened.
        return redirect(url_for(".timeline", span=span, until=math.floor(now.timestamp() * 1000) / 1000))
    found = read_timeline(
        database(),
        None if span is None else timedelta(seconds=span),
        None if until is None else datetime.fromtimestamp(until, UTC),
    )
    unknown = charts.stretches(found.period, found.unknown)
    return render_template(
        "timeline.html",
        timeline=found,
        charts=[charts.queue_chart(queue, unknown) for queue in found.queues],
        unknown=unknown,
        ticks=charts.time_ticks(found.period),
        span=span,
        until=until,
        now=now,
    )


@blueprint.get("/jobs")
def jobs() -> ResponseReturnValue:
    if id := request.args.get("job"):
        return redirect(url_for(".job", id=job_id(id)))
    search = tidied(request.args.get("search", ""))
    # A job's id opens that job. Any other text, or an unknown id, is searched for in the arguments.
    with suppress(OptionError, NoSuchJob):
        return redirect(url_for(".job", id=find_job(database(), search).id))
    now, uncommitted = fleet.now(database()), transactions.uncommitted(database())
    read = partial(read_page, database(), stretch=_stretch(), size=_PAGE, search=search)
    wanted, page = read_meant(database(), filter_from(request.args), read)
    shown = replace(wanted, unchanged_since=now, uncommitted=uncommitted)
    chosen = {name: getattr(wanted, name) for name in ("state", "queue", "kind", "tenant", "error")}
    return render_template(
        "jobs.html",
        page=page,
        offers=_offers(page, shown, search),
        wanted=chosen | {"search": search or None},
        states=STATES,
        queues=sorted(queue.name for queue in fleet.settings(database())),
        routes={route.kind: route for route in fleet.routes(database())},
        now=now,
    )


def _offers(page: Page, wanted: Filter, search: str) -> list[Offer]:
    """Return the bulk actions, such as Retry all, that apply to the listed jobs."""
    count = page.total.jobs if page.total else len(page.jobs)
    if count == len(page.jobs):  # If the page lists every match, its buttons act on exactly those ids.
        wanted = replace(wanted, ids=[job.id for job in page.jobs], uncommitted=None)
    verbs = [verb for verb, states in _APPLIES_TO.items() if count and wanted.state in states]
    return [offer_for_jobs(database(), verb, wanted, count, search=search) for verb in verbs]


def _stretch() -> Stretch:
    """Read from the URL which page of the list to show."""
    before, after = (fields.moment(request.args, name) for name in ("before", "after"))
    time, id = before or after, request.args.get("id")
    if time and id and not (before and after):
        return Stretch(Place(time, job_id(id)), newer=after is not None)
    if time or id:
        abort(400, "A page of jobs starts at a job's `id`, with its time of sending as `before` or `after`.")
    return Stretch()


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    # The time is read before the job, because the page's buttons act only if the job has not changed since
    # then.
    now, listening = fleet.now(database()), read_listening(database(), find_job(database(), id).id)
    detail = show_job(database(), id)
    workflow = read_workflow(database(), detail)
    drawing = graph.draw(workflow) if workflow.edges else None
    return render_template("job.html", job=detail, graph=drawing, now=now, listening=listening)


@blueprint.get("/jobs/<id>/retry")
def retry_from(id: str) -> str:
    return render_template("retry_from.html", plan=plan_retry(database(), id, request.args["from"]))


@blueprint.get("/failures")
def failures() -> str:
    now = fleet.now(database())
    shown = Filter(state="dead", unchanged_since=now, uncommitted=transactions.uncommitted(database()))

    def offer(group: FailureGroup, dead: int, remark: str, like: str | None = None) -> Offer:
        jobs = replace(shown, kind=group.kind, error=group.error_type, error_as_in=like)
        return offer_for_jobs(database(), "retry", jobs, dead, [remark] if remark else [])

    return render_template("failures.html", failures=read_failures(database()), offer=offer, now=now)


@blueprint.get("/workers")
def workers() -> str:
    queues = gather(database(), count=False).values()
    groups = [group for queue in queues for group in queue.groups]
    running: dict[str, Counter[str]] = {group.id: Counter() for group in groups}
    for queue in queues:
        for job in queue.jobs_on_threads_of(queue.alive):
            running[job.worker][job.kind] += 1
    failing = {group: trouble for queue in queues for group, trouble in queue.failing.items()}
    # The queues that have each error. A process's groups usually fail with the same one.
    errors: dict[tuple[str, int, str], list[str]] = {}
    for trouble in failing.values():
        errors.setdefault((trouble.host, trouble.pid, trouble.error), []).append(trouble.queue)
    return render_template(
        "workers.html",
        failing=failing,
        errors=errors,
        groups=groups,
        running=running,
        unserved=[queue.name for queue in queues if not (queue.serving or queue.failing)],
        now=fleet.now(database()),
    )


@blueprint.get("/schedules")
def schedules() -> str:
    chosen = meant_filter(database(), filter_from(request.args))
    search = tidied(request.args.get("search", ""))
    wanted = {
        "kind": chosen.kind,
        "tenant": chosen.tenant,
        "search": check_key("search", search) if search else None,
    }
    page = fields.bounded(request.args, "page", int, 1, _MOST_PAGES, f"from 1 to {_MOST_PAGES:,}") or 1
    if (only := request.args.get("only") or None) not in (None, "failing", "paused"):
        abort(400, "The value of `only` must be failing or paused.")
    rows = read_schedules(
        database(),
        _PAGE + 1,
        offset=(page - 1) * _PAGE,
        failing=only == "failing",
        paused=only == "paused",
        **wanted,
    )
    return render_template(
        "schedules.html",
        schedules=rows[:_PAGE],
        wanted=wanted | {"only": only},
        page=page,
        more=len(rows) > _PAGE,
        now=fleet.now(database()),
    )
