"""The dashboard, for staff: `path("admin/jobs/", include("mainline_jobs.django.urls"))`."""

from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from mainline_jobs.django.database import DjangoDatabase
from mainline_jobs.django.wiring import project_broker, project_database

if TYPE_CHECKING:
    from flask import Flask


@cache
def _site() -> "Flask":
    # Imported late: a job that calls `reverse` loads this module, and a worker has no use for Flask.
    from mainline_jobs.web.app import build

    # Not the broker's own object, whose connections the dashboard would close after each request.
    database = DjangoDatabase(project_database().alias)
    return build(
        database, None, lambda request: True, project_broker().metric_prefix, "python manage.py jobs"
    )


@csrf_exempt  # The dashboard checks a token of its own.
def dashboard(request: HttpRequest, page: str = "", **outer: object) -> HttpResponse:
    from werkzeug import Response

    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _admin_login())
    if not (request.user.is_active and getattr(request.user, "is_staff", False)):
        raise PermissionDenied("The jobs dashboard is for staff.")
    environ = request.META | {  # Under ASGI, META has no wsgi.* keys.
        "SCRIPT_NAME": _for_wsgi(request.path.removesuffix(page).rstrip("/")),
        "PATH_INFO": _for_wsgi(f"/{page}"),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
    }
    answer = Response.from_app(_site(), environ, buffered=True)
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
