"""The pages. Each reads through `insight`, and changes nothing."""

import math
from collections import Counter
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from mainline_jobs.insight.changes import plan_retry
from mainline_jobs.insight.failures import read_failures
from mainline_jobs.insight.jobs import show_job
from mainline_jobs.insight.lists import filter_from, read_page
from mainline_jobs.insight.queues import gather
from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.insight.workflow import read_workflow
from mainline_jobs.model import STATES
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_key
from mainline_jobs.store import Database
from mainline_jobs.store.reading import fleet
from mainline_jobs.store.reading.lists import Place, Stretch
from mainline_jobs.store.reading.schedules import read_schedules
from mainline_jobs.web import charts, fields, graph

blueprint = Blueprint("pages", __name__)

_PAGE = 50
_LONGEST = timedelta(days=366).total_seconds()
_MOST_PAGES = 1_000_000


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
        # Or the address would name another period each time that it was opened.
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
        charts=[charts.lane_chart(lane, unknown) for lane in found.lanes],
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
    now = fleet.now(database())
    wanted, search = filter_from(request.args), request.args.get("search", "").strip()
    chosen = {name: getattr(wanted, name) for name in ("state", "queue", "kind", "tenant", "error")}
    return render_template(
        "jobs.html",
        page=read_page(database(), wanted, _stretch(), _PAGE, search),
        wanted=chosen | {"search": search or None},
        states=STATES,
        tenant_paused=fleet.is_paused(database(), wanted.tenant),
        queues=sorted(queue.name for queue in fleet.settings(database())),
        routes={route.kind: route for route in fleet.routes(database())},
        now=now,
    )


def _stretch() -> Stretch:
    before, after = (fields.moment(request.args, name) for name in ("before", "after"))
    time, id = before or after, request.args.get("id")
    if time and id and not (before and after):
        return Stretch(Place(time, job_id(id)), newer=after is not None)
    if time or id:
        abort(400, "A page of jobs starts at a job's `id`, with its time of sending as `before` or `after`.")
    return Stretch()


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    # Before the job is read, since its buttons apply only if it has not changed since.
    now, detail = fleet.now(database()), show_job(database(), id)
    workflow = read_workflow(database(), detail)
    drawing = graph.draw(workflow) if workflow.edges else None
    return render_template("job.html", job=detail, graph=drawing, now=now, signal_id=uuid4())


@blueprint.get("/jobs/<id>/retry")
def retry_from(id: str) -> str:
    return render_template("retry_from.html", plan=plan_retry(database(), id, request.args["from"]))


@blueprint.get("/failures")
def failures() -> str:
    now = fleet.now(database())
    return render_template("failures.html", failures=read_failures(database()), now=now)


@blueprint.get("/workers")
def workers() -> str:
    queues = gather(database(), count=False).values()
    groups = [group for queue in queues for group in queue.groups]
    running: dict[str, Counter[str]] = {group.id: Counter() for group in groups}
    for queue in queues:
        for job in queue.held_in(queue.alive):
            running[job.worker][job.kind] += 1
    failing = {group: trouble for queue in queues for group, trouble in queue.failing.items()}
    errors: dict[tuple[str, int, str], list[str]] = {}  # A process's groups mostly share one.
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
    chosen = filter_from(request.args)
    search = request.args.get("search", "").strip()
    wanted = {
        "kind": chosen.kind,
        "tenant": chosen.tenant,
        "search": check_key("search", search) if search else None,
    }
    page = fields.bounded(request.args, "page", int, 1, _MOST_PAGES, f"from 1 to {_MOST_PAGES:,}") or 1
    failing = bool(fields.bounded(request.args, "failing", int, 0, 1, "1 or 0"))
    rows = read_schedules(database(), _PAGE + 1, offset=(page - 1) * _PAGE, failing=failing, **wanted)
    return render_template(
        "schedules.html",
        schedules=rows[:_PAGE],
        wanted=wanted | {"failing": 1 if failing else None},
        page=page,
        more=len(rows) > _PAGE,
        now=fleet.now(database()),
    )
