"""The changes. Each is a POST that leads back to its page, with a line on what happened."""

from urllib.parse import urlsplit

from flask import Blueprint, Response, abort, g, request, url_for

from mainline_jobs.broker import Control
from mainline_jobs.insight.jobs import check_filter
from mainline_jobs.insight.text import counted
from mainline_jobs.options import job_id
from mainline_jobs.store.control import Action, change
from mainline_jobs.store.filter import Filter
from mainline_jobs.web.access import set_cookie
from mainline_jobs.web.pages import database, filter_in

blueprint = Blueprint("actions", __name__)

_NOTICE = "mainline_notice"


@blueprint.post("/<any(retry, cancel):action>")
def change_jobs(action: Action) -> Response:
    wanted = filter_in(request.form)
    check_filter(wanted)
    if id := request.form.get("job"):
        wanted = Filter([job_id(id)])
    elif wanted.state is None:
        abort(400, "No jobs are chosen. Give a job or a state.")
    count = change(database(), action, wanted)
    verb = "Retried" if action == "retry" else "Cancelled"
    return _back(f"{verb} {counted(count, 'job')}." if count else "Nothing changed: the jobs had moved on.")


@blueprint.post("/<any(pause, resume):action>")
def change_pause(action: str) -> Response:
    control, queue, kind = Control(database()), request.form.get("queue"), request.form.get("kind")
    if action == "pause":
        control.pause(queue, kind=kind)
        return _back(f"Paused {queue or kind}. Its running jobs will finish.")
    control.resume(queue, kind=kind)
    return _back(f"Resumed {queue or kind}.")


@blueprint.post("/budget")
def budget() -> Response:
    control, queue = Control(database()), request.form["queue"]
    if "reset" in request.form:
        control.reset_budget(queue)
        return _back(f"{queue} has the registry's budget again.")
    if (threads := request.form.get("threads", type=int)) is None:
        abort(400, "A budget is a whole number of threads.")
    control.set_budget(queue, threads)
    return _back(f"{queue} has a budget of {threads} in each worker.")


def _back(notice: str) -> Response:
    # Only the path, with one slash, so that it can never lead to another site.
    page = urlsplit(request.referrer or url_for("pages.overview"))
    location = "/" + page.path.lstrip("/\\") + (f"?{page.query}" if page.query else "")
    response = Response(status=303, headers={"Location": location})
    set_cookie(response, _NOTICE, notice, max_age=30)
    return response


@blueprint.app_template_global()
def take_notice() -> str | None:
    # A page that is refreshing itself in another tab would take it, and never show it.
    g.notice = None if "X-Refresh" in request.headers else request.cookies.get(_NOTICE)
    return g.notice or None


@blueprint.after_app_request
def forget_notice(response: Response) -> Response:
    if g.get("notice"):
        set_cookie(response, _NOTICE, "", max_age=0)
    return response
