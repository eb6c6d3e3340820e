"""The HTTP server for a process's `/metrics` and `/healthz`."""

import copy
import errno
import os
import select
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import prometheus_client

from ..errors import TelemetryError, summary
from ..logs import safe_logger
from .export import exporter
from .resource import sdk_disabled

logger = safe_logger(__name__)

_FIRST_PORT = 9464
_PORTS_TRIED = 1000
_TEXT = "text/plain; charset=utf-8"
EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"

_checks: dict[object, Callable[[], str | None]] = {}
_server: "_Server | None" = None
_starting = threading.Lock()


def add_health_check(check: Callable[[], str | None]) -> Callable[[], None]:
    """Add a check of your own to this process's `/healthz`.

    Args:
        check: Called at each request. It returns None if all is well, or else the problem as text, which
            `/healthz` gives with status 503. A check that raises counts as a problem.

    Returns:
        A function that removes the check again.
    """
    key = object()
    _checks[key] = check

    def remove() -> None:
        _checks.pop(key, None)

    return remove


def metrics_app() -> WSGIApplication:
    """Return a WSGI app that serves this process's metrics, to mount at `/metrics`.

    Raises:
        TelemetryError: The `OTEL_*` variables cannot be used.
    """
    exporter()
    return _metrics


def serve_metrics(port: int | None = None, host: str | None = None) -> tuple[str, int]:
    """Serve `/metrics` and `/healthz` from a background thread, with no authentication.

    Workers do this by themselves. A process has one server, so a second call only returns its address.

    | Variable | Effect |
    |---|---|
    | `OTEL_EXPORTER_PROMETHEUS_HOST` | The default for `host` |
    | `OTEL_EXPORTER_PROMETHEUS_PORT` | The first port to try, in place of 9464 |
    | `OTEL_SERVICE_NAME` | The service's name in spans and in `target_info`, by default `mainline-jobs` |
    | `OTEL_RESOURCE_ATTRIBUTES` | Further labels for `target_info` |
    | `OTEL_SDK_DISABLED=true` | The only way to turn metrics off. It also turns off tracing |

    Args:
        port: The port. The default is the first free one from 9464.
        host: The address to listen on. The default is `127.0.0.1`.

    Returns:
        The host and the port.

    Raises:
        TelemetryError: The address cannot be used, or this process already serves on another port.
    """
    global _server
    exporter()
    with _starting:
        if _server is None:
            _server = _listen(host or os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1", port)
            threading.Thread(target=_server.accept_forever, name="metrics", daemon=True).start()
            if sdk_disabled():
                logger.warning(
                    "Metrics are off, because OTEL_SDK_DISABLED is true. Unset it to get them back."
                )
            logger.info("Serving /metrics and /healthz on %s port %d.", *_server.address)
        elif port and port != _server.address[1]:
            raise TelemetryError(
                f"Cannot serve metrics on port {port}: this process already serves them on "
                f"{_server.address[1]}. Give the port to the first call of serve_metrics."
            )
        return _server.address


def _default_ports() -> range:
    """Return the ports to try. The variable sets only the first, since a host's workers often share it."""
    text = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT", "").strip() or str(_FIRST_PORT)
    if not text.isdecimal() or int(text) > 65535:
        raise TelemetryError(f"OTEL_EXPORTER_PROMETHEUS_PORT must be a port from 0 to 65535, not {text!r}.")
    return range(int(text), min(int(text) + _PORTS_TRIED, 65536))


def metrics_socket() -> socket.socket:
    """The socket that `serve_metrics` listens on, for a supervisor to hand to this process's successors."""
    assert _server is not None
    return _server.socket


def accept_requests(accept: bool) -> None:
    """Start or stop answering. A worker and its replacement share the socket, and only one may answer."""
    assert _server is not None
    if accept != _server.accepting.is_set():
        (_server.accepting.set if accept else _server.accepting.clear)()


def _inherited() -> socket.socket | None:
    """Return the socket that the supervisor passed down, if any. The variable is `descriptor pid`."""
    descriptor, _, parent = os.environ.pop("MAINLINE_METRICS_SOCKET", "").partition(" ")
    return socket.socket(fileno=int(descriptor)) if parent == str(os.getppid()) else None


def _listen(host: str, port: int | None) -> "_Server":
    ports = _default_ports() if port is None else [port]
    for candidate in ports:
        try:
            return _Server(host, candidate)
        except (OSError, OverflowError) as error:
            if port is not None or getattr(error, "errno", None) != errno.EADDRINUSE:
                raise TelemetryError(
                    f"Cannot serve metrics on {host} port {candidate}: {error}. "
                    "Choose another address, or give no port to take the first free one."
                ) from error
    raise TelemetryError(f"Cannot serve metrics: ports {ports[0]} to {ports[-1]} are taken. Give a free one.")


class _Handler(WSGIRequestHandler):
    timeout = 10  # A client that never speaks must not keep its thread.

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug("Request to the metrics server: %r", args)


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.accepting = threading.Event()
        self._inherited = _inherited()
        super().__init__((host, port), _Handler)
        # Another process may take the connection that woke this one.
        self.socket.setblocking(False)
        self.set_app(_app)

    def server_bind(self) -> None:
        if self._inherited is None:
            # HTTPServer's own asks DNS for the host's name, which can stall a boot.
            socketserver.TCPServer.server_bind(self)
            self.accepting.set()
        else:
            self.socket.close()
            self.socket = self._inherited
            self.socket.set_inheritable(False)
        self.address: tuple[str, int] = self.socket.getsockname()[:2]
        self.server_name, self.server_port = self.address
        self.setup_environ()

    def accept_forever(self) -> None:
        # serve_forever would wake twice a second to look for a shutdown that never comes.
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        while self.accepting.wait() and poll.poll() and self.socket.fileno() != -1:
            if self.accepting.is_set():
                self.handle_request()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("A request to the metrics server failed.", exc_info=True)


def _app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    if environ["PATH_INFO"] == "/metrics":
        return _metrics(environ, start_response)
    if environ["PATH_INFO"] != "/healthz":
        return _reply(start_response, "404 Not Found", _TEXT, b"Try /metrics or /healthz.\n")
    if problems := "".join(f"{problem}\n" for problem in map(_problem, _checks.copy().values()) if problem):
        return _reply(start_response, "503 Service Unavailable", _TEXT, problems.encode(errors="replace"))
    return _reply(start_response, "200 OK", _TEXT, b"ok\n")


def _problem(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:
        logger.exception("A health check failed.")
        return f"A health check failed: {summary(error)}"


def _metrics(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    return _reply(start_response, "200 OK", EXPOSITION, metrics_page())


def metrics_page() -> bytes:
    page: Any = _Page()
    return prometheus_client.generate_latest(page)


class _Page:
    """The shared registry, with same-named families merged. An app's own reader adds a second target_info."""

    def collect(self) -> Iterable[prometheus_client.Metric]:
        families: dict[str, prometheus_client.Metric] = {}
        for family in prometheus_client.REGISTRY.collect():
            if (first := families.get(family.name)) is None:
                families[family.name] = family
                continue
            seen = {(sample.name, frozenset(sample.labels.items())) for sample in first.samples}
            merged = families[family.name] = copy.copy(first)  # The bridge reuses its target_info.
            merged.samples = first.samples + [
                sample
                for sample in family.samples
                if (sample.name, frozenset(sample.labels.items())) not in seen
            ]
        return families.values()


def _reply(start_response: StartResponse, status: str, content_type: str, body: bytes) -> Iterable[bytes]:
    start_response(status, [("Content-Type", content_type), ("Content-Length", str(len(body)))])
    return [body]


def _after_fork() -> None:
    global _server, _starting
    if _server is not None:
        # A child that outlived its worker would otherwise keep the port. We overwrite the descriptor, because
        # gevent's `close` needs the parent's hub.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), _server.socket.fileno(), inheritable=False)
    _server, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
