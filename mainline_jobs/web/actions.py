"""The changes. Each is a POST that leads back to its page, with a line on what happened."""

from dataclasses import replace
from urllib.parse import urlsplit
from uuid import UUID, uuid5

from flask import Blueprint, Response, abort, g, request, url_for

from mainline_jobs.control import Control
from mainline_jobs.errors import JobFinished, MessageError, StepError
from mainline_jobs.insight.changes import cancel_text, plan_retry
from mainline_jobs.insight.jobs import find_job
from mainline_jobs.insight.lists import filter_from
from mainline_jobs.insight.pauses import pause_ended, pause_set
from mainline_jobs.insight.text import counted
from mainline_jobs.insight.threads import budget_set
from mainline_jobs.options import job_id
from mainline_jobs.steps import signals
from mainline_jobs.store.control import Action, change
from mainline_jobs.store.reading.step_waits import CancelReach, cancel_reach
from mainline_jobs.web import fields
from mainline_jobs.web.access import set_cookie
from mainline_jobs.web.pages import database

blueprint = Blueprint("actions", __name__)

_NOTICE = "mainline_notice"
_UNDONE = "Nothing was done"


@blueprint.post("/<any(retry, cancel):action>")
def change_jobs(action: Action) -> Response:
    """It reaches only jobs that are as the page showed them, so sending a form twice changes them once."""
    form = request.form
    ids, like = [job_id(id) for id in form.getlist("job")], form.get("like")
    wanted = replace(
        filter_from(form),
        ids=ids or None,
        error_as_in=job_id(like) if like else None,
        unchanged_since=fields.moment(form, "shown_at"),
    )
    if wanted.state is None or wanted.unchanged_since is None:
        abort(400, "That form does not say which jobs it showed. Reload the page and try again.")
    reach = cancel_reach(database(), wanted) if action == "cancel" else CancelReach(0, 0)
    count = change(database(), action, wanted)
    done = cancel_text(count, reach) if action == "cancel" else f"Retried {counted(count, 'job')}."
    if count == reach.cancelling == 0 and len(ids) == 1:
        state = find_job(database(), *ids).state
        return _back(f"{_UNDONE}: the job has changed since that page was shown, and is now {state}.")
    if count == reach.cancelling == 0:
        return _back(f"{_UNDONE}: the jobs have changed since that page was shown.")
    if (missed := form.get("count", 0, type=int) - count - reach.cancelling) > 0:
        done += f" {counted(missed, 'other')} had changed since the page was shown."
    return _back(done)


@blueprint.post("/retry-from")
def retry_from() -> Response:
    """It reaches the job only as it was when the page said what would run again."""
    form = request.form
    if (changed_at := fields.moment(form, "changed_at")) is None:
        abort(400, "That form does not say how it showed the job. Reload the page and try again.")
    job = find_job(database(), form["job"])
    page = url_for("pages.job", id=job.id)
    if job.changed_at != changed_at:
        return _back(
            f"{_UNDONE}: the job has changed since that page was shown, and is now {job.state}.", page
        )
    try:
        plan = replace(plan_retry(database(), job.id, form["step"]), job=job)
        plan.carry_out(database())
    except StepError as error:
        return _back(f"{_UNDONE}: {error}", page)
    return _back(f"Retried 1 job from step {plan.label}.", page)


@blueprint.post("/<any(pause, resume):action>")
def change_pause(action: str) -> Response:
    control = Control(database())
    queue, kind, tenant = map(request.form.get, ("queue", "kind", "tenant"))
    if action == "pause":
        control.pause(queue, kind=kind, tenant=tenant)
        return _back(pause_set(database(), queue, kind, tenant))
    control.resume(queue, kind=kind, tenant=tenant)
    return _back(pause_ended(queue, kind, tenant))


@blueprint.post("/budget")
def budget() -> Response:
    control, queue = Control(database()), request.form["queue"]
    if "reset" in request.form:
        control.reset_budget(queue)
        return _back(f"{queue} has the registry's budget again.")
    if (threads := request.form.get("threads", type=int)) is None:
        abort(400, "A budget is a whole number of threads.")
    control.set_budget(queue, threads)
    return _back(budget_set(database(), queue, threads))


@blueprint.post("/signal")
def signal() -> Response:
    """Sending a form twice makes one signal, unless its name or payload was changed in between."""
    form = request.form
    id = uuid5(UUID(job_id(form["id"])), ascii((form["name"], form["payload"])))
    try:
        payload = signals.parse(form["payload"])
        signals.send(database().query, form["job"], form["name"], payload, str(id))
    except (JobFinished, MessageError) as error:
        return _back(f"{_UNDONE}: {error}")
    dead = find_job(database(), form["job"]).state == "dead"
    kept = ", but the job is dead, and keeps it for its retry" if dead else ""
    return _back(f"Sent the signal {form['name']}{kept}.")


def _back(notice: str, to: str | None = None) -> Response:
    # Only the path, with one slash, so that it can never lead to another site.
    page = urlsplit(to or request.referrer or url_for("pages.overview"))
    location = "/" + page.path.lstrip("/\\") + (f"?{page.query}" if page.query else "")
    response = Response(status=303, headers={"Location": location})
    set_cookie(response, _NOTICE, notice, max_age=30)
    return response


@blueprint.app_template_global()
def take_notice() -> str | None:
    # A page that is refreshing itself in another tab would take it, and never show it.
    g.notice = None if "X-Refresh" in request.headers else request.cookies.get(_NOTICE)
    return g.notice or None


@blueprint.app_template_test()
def setback(notice: str) -> bool:
    return notice.startswith(_UNDONE) or ", but " in notice


@blueprint.after_app_request
def forget_notice(response: Response) -> Response:
    if g.get("notice"):
        set_cookie(response, _NOTICE, "", max_age=0)
    return response
