"""Request metrics and server spans for a WSGI app."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from opentelemetry import context, trace

from .telemetry.export import exporter
from .telemetry.tracing import configured_tracing, mark_failed

T = TypeVar("T")

_METHODS = frozenset(["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"])


class HttpMetrics:
    """Measures each request to its last byte: `app.wsgi_app = HttpMetrics(app.wsgi_app)`.

    Flask's route template is found by itself. For other frameworks, `route(environ)` returns the
    template, or None for a path that matched no route; it is called once the app has answered.
    """

    def __init__(
        self, app: WSGIApplication, *, route: Callable[[WSGIEnvironment], str | None] | None = None
    ) -> None:
        self.app = app
        self.route = route or self._flask_route
        self.series = exporter().http
        self.tracing = configured_tracing()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return _Request(self, environ, start_response)

    def _flask_route(self, environ: WSGIEnvironment) -> str | None:
        if (request := environ.get("werkzeug.request")) is not None:
            rule = getattr(request, "url_rule", None)
            return None if rule is None else str(rule.rule)
        # Flask has dropped its request by the time an error escapes it, so match the path again.
        url_map = getattr(getattr(self.app, "__self__", self.app), "url_map", None)
        if url_map is None:
            return None
        from werkzeug.exceptions import HTTPException

        try:
            return str(url_map.bind_to_environ(environ).match(return_rule=True)[0].rule)
        except HTTPException:
            return None


class _Request:
    """One request, and the response body that the server iterates and closes."""

    def __init__(self, owner: HttpMetrics, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._started = perf_counter()
        self._owner = owner
        self._environ = environ
        self._start_response = start_response
        self._method = environ["REQUEST_METHOD"] if environ["REQUEST_METHOD"] in _METHODS else "_OTHER"
        self._status = 500  # Stays so if the app never answers.
        self._route: str | None = None
        self._finished = False
        self._chunks: Iterator[bytes] | None = None
        self._span: trace.Span | None = None
        if owner.tracing is not None:
            headers = {
                name[5:].lower().replace("_", "-"): value
                for name, value in environ.items()
                if name.startswith("HTTP_")
            }
            caller = owner.tracing.extract(headers)
            self._span = owner.tracing.tracer().start_span(self._method, caller, trace.SpanKind.SERVER)
            self._context = trace.set_span_in_context(self._span, caller)
        self._body = self._step(owner.app, environ, self._respond)

    def _respond(self, status: str, *args: Any, **kwargs: Any) -> Any:
        self._status = int(status[:3])
        self._route = self._owner.route(self._environ)
        return self._start_response(status, *args, **kwargs)

    def __iter__(self) -> "_Request":
        return self

    def __next__(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._step(self._body.__iter__)
        return self._step(self._chunks.__next__)

    def close(self) -> None:
        if hasattr(self._body, "close"):
            self._step(self._body.close)
        self._finish()

    def _step(self, call: Callable[..., T], *args: Any) -> T:
        """Run some of the app's code. The span is current only meanwhile: the server may switch requests."""
        token = None if self._span is None else context.attach(self._context)
        try:
            return call(*args)
        except StopIteration:
            self._finish()
            raise
        except BaseException as error:
            self._finish(error)
            raise
        finally:
            if token is not None:
                context.detach(token)

    def _finish(self, error: BaseException | None = None) -> None:
        if self._finished:
            return
        self._finished = True
        status, route = self._status, self._route
        if error is not None:  # A body that broke off is a failure, whatever its status line said.
            status, route = 500, route or self._owner.route(self._environ)
        self._owner.series[self._method, status, route or "unmatched"].record(perf_counter() - self._started)
        if (span := self._span) is not None:
            span.set_attributes({"http.request.method": self._method, "http.response.status_code": status})
            if route:
                span.set_attribute("http.route", route)
                span.update_name(f"{self._method} {route}")
            if error is not None:
                mark_failed(span, error)
            elif status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            span.end()
