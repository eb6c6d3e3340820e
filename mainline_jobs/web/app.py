"""Builds the dashboard's Flask app, and its error pages."""

from functools import partial

from flask import Flask, render_template, request
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from mainline_jobs.django_advice import typed_as
from mainline_jobs.errors import (
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    MainlineError,
    NoSuchJob,
    OutcomeUnknown,
)
from mainline_jobs.insight import contents, steps, text
from mainline_jobs.store import Database
from mainline_jobs.web import access, actions, audit, charts, pages, prometheus
from mainline_jobs.web.access import Authorize

_NOTHING_DONE = "Nothing was done"


def dashboard(
    url: str | None = None,
    *,
    password: str | None = None,
    authorize: Authorize | None = None,
    metric_prefix: str = "river",
) -> Flask:
    """Return the dashboard as a WSGI app, to mount in your own.

    It connects to the database for each request and holds no connection between them, so it starts and stays
    up while the database is down. Changes are POSTs with a CSRF token, and pages allow no inline script and
    no framing.

    Everything but refreshing and zooming works without JavaScript. The pages have these limits:

    - Jobs counts done jobs up to 100,000, and the other states exactly.
    - Failures reads the error texts of up to 10,000 jobs. Past that, the largest groups are sampled, and can
      only be retried whole.
    - A bulk button changes only the matching jobs that have not changed since the page was shown, and does
      nothing if more match than it counted. After a search, it changes only the jobs on the page.
    - A job whose transaction commits after the page was shown is left alone. Only the count guards against a
      savepoint that had by then been open for 200,000 other transactions.
    - The Signal button answers the wait that the page showed, and no later one. A name that no step waits for
      is kept for the next wait of that name.
    - If the database is lost during a change, the page says that some of it may have been made.

    Args:
        url: The database. The default is `DATABASE_URL`.
        password: A password for HTTP basic authentication, with any user name.
        authorize: A function that is given each `flask.Request`. It returns an `Access` or True to let the
            request in, or a response such as `flask.redirect("/login")`. Anything else gets a 403. It runs
            outside your own app, so read your session from `request.cookies` or `request.environ`. If there
            is a password too, both must pass.
        metric_prefix: The broker's `metric_prefix`, for the series at `/metrics`.

    Raises:
        ConfigurationError: Neither `password` nor `authorize` was given.
    """
    if not password and authorize is None:
        raise ConfigurationError(
            "a mounted dashboard shows every job's arguments to whoever can reach it. "
            "Pass password=..., or authorize=... with a function that takes the request and returns a bool."
        )
    return build(Database(url), password, authorize, metric_prefix)


def build(
    database: Database,
    password: str | None,
    authorize: Authorize | None,
    metric_prefix: str,
    command: str | None = None,
) -> Flask:
    """Build the app. Unlike `dashboard`, this allows no password, and then serves only local browsers.

    `command` is what pages show in place of `mainline-jobs`, such as Django's management command.
    """
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 100_000
    app.config["METRIC_PREFIX"] = metric_prefix
    app.extensions["database"] = database
    app.jinja_options = {"finalize": _printable}
    for function in (text.duration, text.figure, text.counted, text.listed, text.moment, contents.as_text):
        app.add_template_filter(function)
    app.add_template_filter(text.exact_duration)
    app.add_template_filter(text.either)
    app.add_template_filter(text.clock_time)
    app.add_template_filter(text.ending_text)
    app.add_template_filter(text.split_commands)
    app.add_template_filter(partial(typed_as, command), "as_typed")
    app.add_template_test(text.never_comes)
    app.add_template_filter(steps.progress_text)
    app.add_template_filter(steps.states_text)
    app.add_template_filter("{:,}".format, "number")
    app.add_template_global(charts.thread_bar)

    access.guard(app, password, authorize)
    for blueprint in (pages.blueprint, actions.blueprint, audit.blueprint, prometheus.blueprint):
        app.register_blueprint(blueprint)
    app.register_error_handler(MainlineError, _explain)
    app.register_error_handler(HTTPException, _explain_http)
    # A dashboard is idle most of the day, and the connections are better left to the workers.
    app.teardown_request(lambda error: database.close())
    return app


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _explain(error: MainlineError) -> ResponseReturnValue:
    code, title = 400, "That cannot be done"
    if isinstance(error, NoSuchJob):
        code, title = 404, "No such job"
    elif isinstance(error, DatabaseUnavailable | DatabaseError | ConfigurationError):
        code, title = 503, "The database cannot be read"
    # An error page reloads itself until the database is back, but not after a POST, which must not be
    # repeated.
    live = code == 503 and request.method == "GET"
    if isinstance(error, OutcomeUnknown):
        title = "The database was lost during the change"
    # After a DatabaseError we cannot say that nothing was done, because earlier statements may have
    # committed.
    elif request.method == "POST" and not isinstance(error, DatabaseError):
        title = _NOTHING_DONE
    return render_template("error.html", title=title, message=str(error), live=live), code


def _explain_http(error: HTTPException) -> ResponseReturnValue:
    code, title, message = error.code or 500, error.name, error.description
    # After a log-in, the browser returns to the form's address with a GET, and without the form.
    if code == 405:
        title, message = (
            _NOTHING_DONE,
            "If you have just logged in, go back to the page and press its button again.",
        )
    elif request.method == "POST" and code < 500:
        title = _NOTHING_DONE
    return render_template("error.html", title=title, message=message), code
