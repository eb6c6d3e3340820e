"""The dashboard: `path("admin/jobs/", include("mainline_jobs.django.urls"))`.

As in the admin, it is for staff: `view_job` lets them read, and `change_job` lets them act too.
`manage.py migrate` creates both, and the admin lists them as "Can view jobs" and "Can control jobs".
With shards, the path names one: `"admin/jobs/<shard>/"`.
"""

import logging
from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING, cast

from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError, connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.wiring import project_broker, project_databases
from mainline_jobs.errors import ConfigurationError

if TYPE_CHECKING:
    from django.contrib.auth.models import PermissionsMixin
    from flask import Flask

    from mainline_jobs.web import Access

logger = logging.getLogger("mainline_jobs.django")

_ACCESS = "mainline_jobs.access"  # A key of the WSGI environment, which no header can set.


class _LacksPermission(Exception):
    """A member of staff has neither of the dashboard's permissions."""


@cache
def _site(alias: str) -> "Flask":
    # Imported late: a job that calls `reverse` loads this module, and a worker has no use for Flask.
    from mainline_jobs.web.app import build

    # Not the broker's own object, whose connections the dashboard would close after each request.
    database = DjangoDatabase(alias)
    command = "python manage.py jobs"
    if project_broker().shards.databases:
        command = f"MAINLINE_SHARD={alias} {command}"
    return build(
        database, None, lambda request: request.environ[_ACCESS], project_broker().metric_prefix, command
    )


def _alias(shard: object) -> str:
    aliases = project_databases()
    if not project_broker().shards.databases:
        return next(iter(aliases))
    if shard is None:
        raise ConfigurationError('each shard has its own dashboard. Mount them at "admin/jobs/<shard>/".')
    if shard not in aliases:
        raise Http404("There is no such shard.")
    return str(shard)


@login_not_required  # The view asks for the log-in itself, and has its own pages for when that fails.
@csrf_exempt  # The dashboard checks a token of its own.
def dashboard(request: HttpRequest, page: str = "", **outer: object) -> HttpResponse:
    from werkzeug import Response

    root = request.path.removesuffix(page).rstrip("/")
    try:
        access = _access(request)
    except (OperationalError, InterfaceError):  # Sessions and users are in a database too.
        logger.warning("The jobs dashboard cannot read the user's session.", exc_info=True)
        return _outage(request, root)
    except _LacksPermission:
        return _forbidden(root)
    if access is None:
        return _log_in(request, root)
    environ = request.META | {  # Under ASGI, META has no wsgi.* keys.
        _ACCESS: access,
        "SCRIPT_NAME": _for_wsgi(root),
        "PATH_INFO": _for_wsgi(f"/{page}"),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
    }
    answer = Response.from_app(_site(_alias(outer.get("shard"))), environ, buffered=True)
    # Django's test client follows only a redirect of Django's own class.
    response = HttpResponseRedirect(answer.location) if answer.location else HttpResponse()
    response.status_code, response.content = answer.status_code, answer.get_data()
    for name, value in answer.headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _access(request: HttpRequest) -> "Access | None":
    """What the user may do, or None for a visitor who is not logged in."""
    from mainline_jobs.web import Access

    if not request.user.is_authenticated:
        return None
    if not (request.user.is_active and getattr(request.user, "is_staff", False)):
        raise PermissionDenied("The jobs dashboard is for staff.")
    has_perm = cast("PermissionsMixin", request.user).has_perm
    may_act = has_perm("mainline_jobs.change_job")
    if not (may_act or has_perm("mainline_jobs.view_job")):
        raise _LacksPermission
    return Access(str(request.user.get_username()) or f"user {request.user.pk}", read_only=not may_act)


def _outage(request: HttpRequest, root: str) -> HttpResponse:
    """The page for a database outage. It names no host or error, since the visitor is not identified."""
    from mainline_jobs.web.standalone_page import standalone_page

    reading = request.method != "POST"
    title = "The database cannot be read" if reading else "Nothing was done"
    message = "The database is unavailable, so your log-in could not be checked."
    page, headers = standalone_page(title, message, link=("Go to the overview", f"{root}/"), retry=reading)
    return HttpResponse(page, status=503, headers=headers)


def _forbidden(root: str) -> HttpResponse:
    """Our own page, since Django's page for PermissionDenied does not show the reason."""
    from mainline_jobs.web.standalone_page import standalone_page

    message = (
        'Ask an administrator for the permission mainline_jobs.view_job ("Can view jobs") to read this '
        'dashboard, or mainline_jobs.change_job ("Can control jobs") to act on jobs too.'
    )
    page, headers = standalone_page(
        "You need a permission", message, link=("Try again", f"{root}/"), retry=False
    )
    return HttpResponse(page, status=403, headers=headers)


def _log_in(request: HttpRequest, root: str) -> HttpResponse:
    from mainline_jobs.web.standalone_page import standalone_page

    if request.method != "POST":
        return redirect_to_login(request.get_full_path(), _admin_login())
    # Logging in loses the form's data, so return to the form's page. The log-in view checks that address.
    login = redirect_to_login(request.headers.get("Referer") or f"{root}/", _admin_login())
    message = "Your session has ended. Log in, look at the page again, and then press the button."
    page, headers = standalone_page(
        "Nothing was done", message, link=("Log in", login["Location"]), retry=False
    )
    return HttpResponse(page, status=403, headers=headers)


def _admin_login() -> str | None:
    """Without the admin, None stands for LOGIN_URL."""
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None


def _for_wsgi(path: str) -> str:
    return path.encode().decode("latin-1")


for alias in connections:
    transaction.non_atomic_requests(alias)(dashboard)

app_name = "mainline_jobs"
urlpatterns = [re_path(r"^$", dashboard, name="dashboard"), re_path(r"^(?P<page>.+)$", dashboard)]
