"""Request metrics, server spans and the `/metrics` page for an ASGI app."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from .telemetry.export import exporter
from .telemetry.server import EXPOSITION, metrics_page
from .telemetry.tracing import configured_tracing
from .web import Measurement, django_route

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

# The status recorded when a client leaves early, as in nginx. It keeps such requests out of the 5xx counts.
_CLIENT_LEFT = 499


class AsgiMetrics:
    """ASGI middleware that times each request, and traces it if tracing is on.

    Use it as `app.add_middleware(AsgiMetrics)` or `app = AsgiMetrics(app)`.

    Args:
        app: The ASGI app to wrap.
        route: A function from the scope to the route's template, or to None for a path that matched no route.
            It is called once the app has answered. FastAPI, Starlette and Django do not need one.

    Raises:
        TelemetryError: The `OTEL_*` variables cannot be used.
    """

    def __init__(
        self, app: Callable[..., Any], *, route: Callable[[Scope], str | None] | None = None
    ) -> None:
        self.app = app
        self.route = route
        self.series = exporter().http
        self.tracing = configured_tracing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        arrived = dict(scope)  # A copy, because nested routers change the scope.

        def find_route() -> str | None:
            return self.route(scope) if self.route else _known_route(self.app, arrived, scope)

        measurement = Measurement(self.series, scope["method"], find_route)
        if self.tracing is not None:
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
            measurement.trace(self.tracing, headers, scope.get("scheme", "http"), scope["path"])
        client_left = False

        async def watch_receive() -> Event:
            nonlocal client_left
            event = await receive()
            client_left |= event["type"] == "http.disconnect"
            return event

        async def watch_send(event: Event) -> None:
            nonlocal client_left
            if event["type"] == "http.response.start":
                # A framework turns an abandoned upload into a 400 or a 500, which nobody receives.
                measurement.answered(_CLIENT_LEFT if client_left else event["status"])
            try:
                await send(event)
            except OSError:  # Since ASGI 2.4, this is how the server says that the client has left.
                client_left = True
                raise
            if event["type"] == "http.response.body" and not event.get("more_body"):
                measurement.finish()  # The app may go on with background tasks, which are not the request.

        with measurement.span_current():
            try:
                await self.app(scope, watch_receive, watch_send)
            except BaseException as error:
                if client_left:
                    measurement.answered(_CLIENT_LEFT)
                measurement.finish(None if client_left else error)
                raise
            if measurement.status is None and client_left:
                measurement.answered(_CLIENT_LEFT)
            measurement.finish()


def _known_route(app: object, arrived: Scope, scope: Scope) -> str | None:
    # Starlette's scope names only the innermost route, without the prefixes of its mounts and routers. So
    # the path is matched again, from the app that the request had reached when it got here.
    for candidate in (arrived.get("app"), app, scope.get("router")):
        if (routes := getattr(candidate, "routes", None)) is not None and "starlette.routing" in sys.modules:
            return _starlette_route(routes, arrived)
    return django_route(scope["path"].removeprefix(scope.get("root_path", "")) or "/")


def _starlette_route(routes: Iterable[Any], scope: Scope) -> str | None:
    from starlette.routing import Host, Match, Mount

    # FastAPI keeps an included router's prefix apart from its routes, and this function joins them.
    flatten: Any = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    wrong_method = None
    for route in flatten(routes):
        match, inner = route.matches(dict(scope))
        if match is Match.NONE:
            continue
        template: str = getattr(route, "path", None) or ""
        if match is Match.PARTIAL:
            wrong_method = wrong_method or template
        elif not isinstance(getattr(route, "original_route", route), Mount | Host):
            return template
        elif route.routes:
            rest = _starlette_route(route.routes, {**scope, **inner})
            return rest and template + rest
        else:
            return template + "/{path}"  # Static files, or an app of another framework.
    return wrong_method


class _MetricsPage:
    # It is an object because Starlette would take a function for an endpoint, and pass it a request.
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        body = await asyncio.to_thread(metrics_page)  # A gauge's source may query a database.
        headers = [(b"content-type", EXPOSITION.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def asgi_metrics_app() -> Any:
    """Return an ASGI app that serves this process's metrics, to mount at `/metrics`.

    Raises:
        TelemetryError: The `OTEL_*` variables cannot be used.
    """
    exporter()
    return _MetricsPage()
