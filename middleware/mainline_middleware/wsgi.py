"""Request metrics and server spans for a WSGI app."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .telemetry.export import exporter
from .telemetry.tracing import configured_tracing
from .web import Measurement, django_route

T = TypeVar("T")


class HttpMetrics:
    """WSGI middleware that times each request to its last byte, and traces it if tracing is on.

    Use it as `app.wsgi_app = HttpMetrics(app.wsgi_app)`.

    Args:
        app: The WSGI app to wrap.
        route: A function from the environ to the route's template, or to None for a path that matched no
            route. It is called once the app has answered. Flask and Django do not need one.

    Raises:
        TelemetryError: The `OTEL_*` variables cannot be used.
    """

    def __init__(
        self, app: WSGIApplication, *, route: Callable[[WSGIEnvironment], str | None] | None = None
    ) -> None:
        self.app = app
        self.route = route or self._known_route
        self.series = exporter().http
        self.tracing = configured_tracing()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return _Request(self, environ, start_response)

    def _known_route(self, environ: WSGIEnvironment) -> str | None:
        request: Any = environ.get("werkzeug.request")
        if hasattr(request, "url_rule"):
            return None if request.url_rule is None else str(request.url_rule.rule)
        # Flask has dropped its request by the time an error escapes it, so match the path again.
        url_map = getattr(getattr(self.app, "__self__", self.app), "url_map", None)
        if url_map is None:
            return django_route(_text(environ.get("PATH_INFO") or "/"))
        from werkzeug.exceptions import HTTPException

        try:
            return str(url_map.bind_to_environ(environ).match(return_rule=True)[0].rule)
        except HTTPException:
            return None


def _text(path: str) -> str:
    """Decode a path, which WSGI passes as Latin-1. One that Django has already decoded is left as it is."""
    try:
        return path.encode("latin-1").decode()
    except UnicodeError:
        return path


class _Request:
    """One request, and the response body that the server iterates and closes."""

    def __init__(self, owner: HttpMetrics, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._start_response = start_response
        self._chunks: Iterator[bytes] | None = None
        self._measurement = Measurement(owner.series, environ["REQUEST_METHOD"], lambda: owner.route(environ))
        if owner.tracing is not None:
            headers = {
                name[5:].lower().replace("_", "-"): value
                for name, value in environ.items()
                if name.startswith("HTTP_")
            }
            path = _text(environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", ""))
            self._measurement.trace(owner.tracing, headers, environ.get("wsgi.url_scheme", "http"), path)
        self._body = self._call_app(owner.app, environ, self._respond)

    def _respond(self, status: str, *args: Any, **kwargs: Any) -> Any:
        self._measurement.answered(int(status[:3]))
        return self._start_response(status, *args, **kwargs)

    def __iter__(self) -> "_Request":
        return self

    def __next__(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._call_app(self._body.__iter__)
        return self._call_app(self._chunks.__next__)

    def close(self) -> None:
        if hasattr(self._body, "close"):
            self._call_app(self._body.close)
        self._measurement.finish()

    def _call_app(self, call: Callable[..., T], *args: Any) -> T:
        """Run app code with the span current only for that call, since the server may interleave requests."""
        with self._measurement.span_current():
            try:
                return call(*args)
            except StopIteration:
                self._measurement.finish()
                raise
            except BaseException as error:
                self._measurement.finish(error)
                raise
