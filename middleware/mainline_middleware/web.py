"""Measuring one web request, whether it came through WSGI or ASGI."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from opentelemetry import context, trace

from .telemetry.series import HttpSeries
from .telemetry.tracing import Tracing, mark_failed

_METHODS = frozenset(["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"])


class Measurement:
    """One request's duration and its server span. `find_route` returns its route's template, or None."""

    def __init__(self, series: HttpSeries, method: str, find_route: Callable[[], str | None]) -> None:
        self._started = perf_counter()
        self._series = series
        self._method = method if method in _METHODS else "_OTHER"
        self._find_route = find_route
        self._route: str | None = None
        self._finished = False
        self._span: trace.Span | None = None
        self.status: int | None = None

    def trace(self, tracing: Tracing, headers: dict[str, str], scheme: str, path: str) -> None:
        caller = tracing.extract(headers)
        attributes = {"http.request.method": self._method, "url.scheme": scheme, "url.path": path}
        self._span = tracing.tracer().start_span(self._method, caller, trace.SpanKind.SERVER, attributes)
        self._context = trace.set_span_in_context(self._span, caller)

    @contextmanager
    def span_current(self) -> Iterator[None]:
        token = None if self._span is None else context.attach(self._context)
        try:
            yield
        finally:
            if token is not None:
                context.detach(token)

    def answered(self, status: int) -> None:
        # The route is found now, while the framework still has the request at hand.
        self.status, self._route = status, self._find_route()

    def finish(self, error: BaseException | None = None) -> None:
        if self._finished:
            return
        self._finished = True
        status, route = self.status, self._route
        if error is not None or status is None:  # A body that broke off failed, whatever its status said.
            status, route = 500, route or self._find_route()
        self._series[self._method, status, route or "unmatched"].record(perf_counter() - self._started)
        if (span := self._span) is not None:
            span.set_attribute("http.response.status_code", status)
            if route:
                span.set_attribute("http.route", route)
                span.update_name(f"{self._method} {route}")
            if error is not None:
                mark_failed(span, error)
            elif status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            span.end()


def django_route(path: str) -> str | None:
    """The template that Django matches `path` to, in the URLconf and the language of the current request."""
    urls = sys.modules.get("django.urls")
    if urls is None:
        return None
    try:
        return "/" + str(urls.resolve(path).route).removeprefix("^").removesuffix("$")
    except Exception:  # No route matches, or this process uses Django for something other than its URLs.
        return None
