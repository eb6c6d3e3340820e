"""The pages. Each reads through `insight`, and changes nothing."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from mainline_jobs.insight.jobs import list_jobs, show_job
from mainline_jobs.insight.queues import gather
from mainline_jobs.insight.status import read_status
from mainline_jobs.insight.timeline import read_timeline
from mainline_jobs.insight.workflow import read_workflow
from mainline_jobs.model import STATES
from mainline_jobs.options import job_id
from mainline_jobs.store import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import fleet, history
from mainline_jobs.web import charts, graph

blueprint = Blueprint("pages", __name__)

_PAGE = 50
_LONGEST = timedelta(days=366).total_seconds()
_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


def database() -> Database:
    found: Database = current_app.extensions["database"]
    return found


def filter_in(fields: Mapping[str, str]) -> Filter:
    given: dict[str, Any] = {name: fields.get(name) or None for name in ("state", "queue", "kind", "error")}
    return Filter(**given)


@blueprint.get("/")
def overview() -> str:
    status = read_status(database())
    return render_template("overview.html", status=status, now=status.at)


@blueprint.get("/timeline")
def timeline() -> str:
    span, until = (request.args.get(name, type=float) for name in ("span", "until"))
    if not (span is None or 0 < span <= _LONGEST) or not (until is None or 0 < until < _LATEST):
        abort(400, "span is a number of seconds up to a year, and until is in seconds since 1970.")
    found = read_timeline(
        database(),
        None if span is None else timedelta(seconds=span),
        None if until is None else datetime.fromtimestamp(until, UTC),
    )
    return render_template(
        "timeline.html",
        timeline=found,
        charts=[charts.lane_chart(lane) for lane in found.lanes],
        ticks=charts.time_ticks(found.period),
        span=span,
        until=until,
    )


@blueprint.get("/jobs")
def jobs() -> ResponseReturnValue:
    if id := request.args.get("job"):
        return redirect(url_for(".job", id=job_id(id)))
    wanted = filter_in(request.args)
    time = request.args.get("before", type=datetime.fromisoformat)
    before = (time, job_id(request.args.get("id"))) if time else None
    found = list_jobs(database(), wanted, _PAGE + 1, before)
    return render_template(
        "jobs.html",
        jobs=found[:_PAGE],
        more=len(found) > _PAGE,
        wanted=vars(wanted),
        states=STATES,
        queues=sorted(queue.name for queue in fleet.settings(database())),
        routes={route.kind: route for route in fleet.routes(database())},
        now=fleet.now(database()),
    )


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    detail = show_job(database(), id)
    workflow = read_workflow(database(), detail)
    drawing = graph.draw(workflow) if workflow.edges else None
    return render_template("job.html", job=detail, graph=drawing, now=fleet.now(database()))


@blueprint.get("/failures")
def failures() -> str:
    groups = history.failures(database())
    cut = sum(group.attempts for group in groups) >= history.MOST_FAILURES
    return render_template("failures.html", groups=groups, cut=cut, now=fleet.now(database()))


@blueprint.get("/workers")
def workers() -> str:
    queues = gather(database(), None, count=False).values()
    groups = [group for queue in queues for group in queue.groups]
    running: dict[str, Counter[str]] = {group.id: Counter() for group in groups}
    for queue in queues:
        for job in queue.held_in(group for group in queue.groups if group.health != "gone"):
            running[job.worker][job.kind] += 1
    return render_template(
        "workers.html",
        groups=groups,
        running=running,
        unserved=[queue.name for queue in queues if not queue.serving],
        now=fleet.now(database()),
    )


@blueprint.get("/schedules")
def schedules() -> str:
    return render_template(
        "schedules.html",
        schedules=fleet.schedules(database()),
        paused={route.kind for route in fleet.routes(database()) if route.paused},
        now=fleet.now(database()),
    )
