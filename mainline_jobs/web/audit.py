"""The Audit page."""

from flask import Blueprint, render_template, request

from mainline_jobs.insight.audit import action_text, audit_filter, filter_text
from mainline_jobs.store.reading import fleet
from mainline_jobs.store.reading.audit import entries
from mainline_jobs.web import fields
from mainline_jobs.web.pages import database

blueprint = Blueprint("audit", __name__)
blueprint.add_app_template_filter(action_text)
blueprint.add_app_template_filter(filter_text)

_PAGE = 50


@blueprint.get("/audit")
def page() -> str:
    before = fields.bounded(request.args, "before", int, 1, 2**62, "an entry's number")
    wanted = audit_filter(request.args, before)
    found = entries(database(), wanted, _PAGE + 1)
    return render_template(
        "audit.html",
        entries=found[:_PAGE],
        more=len(found) > _PAGE,
        wanted=vars(wanted),
        now=fleet.now(database()),
    )
