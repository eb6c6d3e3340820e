"""The dashboard's POSTs. Each carries out an order, and redirects to its page with a notice of the result."""

from functools import partial
from urllib.parse import urlsplit

from flask import Blueprint, Response, g, request, url_for

from mainline_jobs.errors import MessageError
from mainline_jobs.insight.text import printable
from mainline_jobs.orders import jobs, schedules, signals
from mainline_jobs.orders.jobs import RetryFrom
from mainline_jobs.orders.order import Receipt, carry_out, nothing
from mainline_jobs.orders.settings import CurrentSettings
from mainline_jobs.web import forms
from mainline_jobs.web.access import set_cookie
from mainline_jobs.web.pages import database

blueprint = Blueprint("actions", __name__)

_NOTICE = "mainline_notice"
# In bytes. A cookie may escape each byte as four, and browsers drop a cookie of over 4,096.
_LONGEST_NOTICE = 900


def submit_order(action: str) -> Response:
    page = request.referrer
    try:
        order = forms.order_in(action, request.form)
        if isinstance(order, RetryFrom):
            page = url_for("pages.job", id=order.job)
        receipt = carry_out(database(), order)
    # A signal's payload is invalid. Going back to the page lets the operator type it again.
    except MessageError as refusal:
        receipt = nothing(str(refusal))
    # Keep only the referrer's path, with one leading slash, so that the redirect cannot lead to another site.
    back = urlsplit(page or url_for("pages.overview"))
    location = "/" + back.path.lstrip("/\\") + (f"?{back.query}" if back.query else "")
    response = Response(status=303, headers={"Location": location})
    text = printable(receipt.text).encode()
    cut = text[:_LONGEST_NOTICE].decode(errors="ignore") + ("…" if text[_LONGEST_NOTICE:] else "")
    set_cookie(response, _NOTICE, f"{receipt.effect}:{cut}", max_age=30)
    return response


for action in forms.READERS:
    blueprint.add_url_rule(f"/{action}", action, partial(submit_order, action), methods=["POST"])

blueprint.add_app_template_global(forms.form_of)
for offer in (
    jobs.offer_for_job,
    jobs.offer_retry_from,
    schedules.offer_for_schedule,
    signals.offer_signal,
):
    blueprint.add_app_template_global(offer)


@blueprint.app_template_global()
def switches() -> CurrentSettings:
    found: CurrentSettings = g.setdefault("switches", CurrentSettings(database()))
    return found


@blueprint.app_template_global()
def take_notice() -> Receipt | None:
    # A background refresh in another tab must not consume the notice, since it would never show it.
    g.notice = None if "X-Refresh" in request.headers else request.cookies.get(_NOTICE)
    if not g.notice:
        return None
    effect, _, text = g.notice.partition(":")
    return Receipt(text, "whole" if effect == "whole" else "partial")


@blueprint.after_app_request
def forget_notice(response: Response) -> Response:
    if g.get("notice"):
        set_cookie(response, _NOTICE, "", max_age=0)
    return response
