"""The dashboard: `path("admin/jobs/", include("mainline_jobs.django.urls"))`.

As in the admin, it is for staff: `view_job` lets them read, and `change_job` lets them act too.
With shards, the path names one: "admin/jobs/<shard>/".
"""

from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import NoReverseMatch, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.wiring import project_broker, project_databases
from mainline_jobs.errors import ConfigurationError

if TYPE_CHECKING:
    from flask import Flask

_ACCESS = "mainline_jobs.access"  # A key of the WSGI environment, which no header can set.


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


@csrf_exempt  # The dashboard checks a token of its own.
def dashboard(request: HttpRequest, page: str = "", **outer: object) -> HttpResponse:
    from werkzeug import Response

    from mainline_jobs.web import Access

    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _admin_login())
    if not (request.user.is_active and getattr(request.user, "is_staff", False)):
        raise PermissionDenied("The jobs dashboard is for staff.")
    may_act = request.user.has_perm("mainline_jobs.change_job")
    if not (may_act or request.user.has_perm("mainline_jobs.view_job")):
        raise PermissionDenied("The jobs dashboard needs the permission mainline_jobs.view_job.")
    environ = request.META | {  # Under ASGI, META has no wsgi.* keys.
        _ACCESS: Access(str(request.user.get_username()) or f"user {request.user.pk}", read_only=not may_act),
        "SCRIPT_NAME": _for_wsgi(request.path.removesuffix(page).rstrip("/")),
        "PATH_INFO": _for_wsgi(f"/{page}"),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
    }
    answer = Response.from_app(_site(_alias(outer.get("shard"))), environ, buffered=True)
    response = HttpResponse(answer.get_data(), status=answer.status_code)
    for name, value in answer.headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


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
