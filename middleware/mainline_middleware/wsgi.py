"""Request metrics and server spans for a WSGI app."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .telemetry.export import exporter
from .telemetry.tracing import configured_tracing
from .web import Measurement, django_route

T = TypeVar("T")


class HttpMetrics:
    """Measures each request to its last byte: `app.wsgi_app = HttpMetrics(app.wsgi_app)`.

    Flask's and Django's route templates are found by themselves. For other frameworks, `route(environ)`
    returns the template, or None for a path that matched no route; it is called once the app has answered.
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
    """WSGI passes a path's bytes as Latin-1, but Django decodes them in the environ itself."""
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
        self._body = self._step(owner.app, environ, self._respond)

    def _respond(self, status: str, *args: Any, **kwargs: Any) -> Any:
        self._measurement.answered(int(status[:3]))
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
        self._measurement.finish()

    def _step(self, call: Callable[..., T], *args: Any) -> T:
        """Run some of the app's code. The span is current only meanwhile: the server may switch requests."""
        with self._measurement.span_current():
            try:
                return call(*args)
            except StopIteration:
                self._measurement.finish()
                raise
            except BaseException as error:
                self._measurement.finish(error)
                raise
