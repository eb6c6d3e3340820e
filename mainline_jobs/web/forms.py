"""Turns an order into a form's hidden fields, and a posted form back into an order.

An order is an operator's change, together with what the page showed them (see `mainline_jobs.orders`).
"""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote

from flask import abort
from werkzeug.datastructures import MultiDict

from mainline_jobs.insight.lists import filter_from
from mainline_jobs.options import job_id
from mainline_jobs.orders.jobs import ChangeJobs, RetryFrom, Verb
from mainline_jobs.orders.order import Order
from mainline_jobs.orders.schedules import SwitchSchedule
from mainline_jobs.orders.settings import SCOPES, Pause, Resume, SetBudget, SetTenantLimit
from mainline_jobs.orders.signals import SendSignal
from mainline_jobs.sending.options import check_key
from mainline_jobs.steps import signals
from mainline_jobs.store.control import Scope
from mainline_jobs.web import fields

Posted = MultiDict[str, str]

# Hidden fields are percent-encoded. Otherwise a name could come back changed, because browsers rewrite line
# breaks in a field, and our pages escape other control characters.
_NOT_ENCODED = " " + string.punctuation.replace("%", "")
_TYPED_BY_USER = ("name", "payload", "threads", "jobs", "seconds")


class Form(NamedTuple):
    action: str  # A key of `READERS`.
    hidden: list[tuple[str, str]]


def form_of(order: Order) -> Form:
    action, given = _fields_of(order)
    return Form(
        action,
        [
            (name, quote(one.isoformat() if isinstance(one, datetime) else str(one), _NOT_ENCODED))
            for name, value in given.items()
            for one in (value if isinstance(value, list) else [value])
            if one is not None
        ],
    )


def order_in(action: str, form: Posted) -> Order:
    decoded = [
        (name, text if name in _TYPED_BY_USER else unquote(text)) for name, text in form.items(multi=True)
    ]
    return READERS[action](MultiDict(decoded))


def _fields_of(order: Order) -> tuple[str, Mapping[str, object]]:
    match order:
        case ChangeJobs(verb, jobs, count):
            names = {name: getattr(jobs, name) for name in ("state", "queue", "kind", "tenant", "error")}
            return verb, names | {
                "job": list(jobs.ids or ()),
                "like": jobs.error_as_in,
                "shown_at": jobs.unchanged_since,
                "uncommitted": jobs.uncommitted and " ".join(jobs.uncommitted),
                "count": count,
            }
        case RetryFrom():
            return "retry-from", vars(order)
        case SendSignal():
            return "signal", {"job": order.job, "shown": order.shown}
        case Pause() | Resume():
            action = "pause" if isinstance(order, Pause) else "resume"
            return action, {order.scope: order.name, "shown": order.shown}
        case SetBudget():
            return "budget", {"queue": order.queue, "shown": order.shown}
        case SetTenantLimit():
            return "tenant-limit", {"tenant": order.tenant, "shown": order.shown}
        case SwitchSchedule():
            action = "pause-schedule" if order.pausing else "resume-schedule"
            return action, {"schedule": order.name, "shown": order.shown}
    raise TypeError(f"{type(order).__name__} has no form")


def _change_jobs(verb: Verb, form: Posted) -> Order:
    ids, like = [job_id(id) for id in form.getlist("job")], form.get("like")
    jobs = replace(
        filter_from(form),
        ids=ids or None,
        error_as_in=job_id(like) if like else None,
        unchanged_since=fields.moment(form, "shown_at"),
        uncommitted=[str(int(id)) for id in re.findall(r"\d{1,10}", form.get("uncommitted", ""))] or None,
    )
    count = fields.bounded(form, "count", int, 1, 10**12, "the number of jobs")
    if jobs.state is None or jobs.unchanged_since is None or count is None:
        abort(400, "That form does not say which jobs it showed. Reload the page and try again.")
    return ChangeJobs(verb, jobs, count)


def _retry_from(form: Posted) -> Order:
    if (changed_at := fields.moment(form, "changed_at")) is None:
        abort(400, "That form does not say how it showed the job. Reload the page and try again.")
    return RetryFrom(job_id(form["job"]), form["step"], changed_at)


def _signal(form: Posted) -> Order:
    return SendSignal(job_id(form["job"]), _shown(form), form["name"], signals.parse(form["payload"]))


def _pause(form: Posted) -> Order:
    seconds = fields.bounded(form, "seconds", int, 1, 366 * 86_400, "from a second to a year")
    return Pause(*_paused_thing(form), _shown(form), None if seconds is None else timedelta(seconds=seconds))


def _resume(form: Posted) -> Order:
    return Resume(*_paused_thing(form), _shown(form))


def _paused_thing(form: Posted) -> tuple[Scope, str]:
    if len(scopes := [scope for scope in SCOPES if scope in form]) != 1:
        abort(400, f"That form must name exactly one of: {', '.join(SCOPES)}.")
    return scopes[0], _name(form, scopes[0])


def _budget(form: Posted) -> Order:
    threads = None if "reset" in form else fields.whole_number(form, "threads", "a budget")
    return SetBudget(_name(form, "queue"), _shown(form), threads)


def _tenant_limit(form: Posted) -> Order:
    jobs = None if "reset" in form else fields.whole_number(form, "jobs", "a tenant's limit")
    return SetTenantLimit(_name(form, "tenant"), _shown(form), _name(form, "queue"), jobs)


def _switch_schedule(pausing: bool, form: Posted) -> Order:
    return SwitchSchedule(_name(form, "schedule"), pausing, _shown(form))


def _name(form: Posted, field: str) -> str:
    return check_key(field, form[field])


def _shown(form: Posted) -> str:
    """Return the state that the page showed, which the order checks before it acts.

    It is never None, which would skip that check. An empty text means that the page showed no pause or
    override.
    """
    return form.get("shown", "")


READERS: dict[str, Callable[[Posted], Order]] = {
    "retry": partial(_change_jobs, "retry"),
    "cancel": partial(_change_jobs, "cancel"),
    "retry-from": _retry_from,
    "signal": _signal,
    "pause": _pause,
    "resume": _resume,
    "budget": _budget,
    "tenant-limit": _tenant_limit,
    "pause-schedule": partial(_switch_schedule, True),
    "resume-schedule": partial(_switch_schedule, False),
}
