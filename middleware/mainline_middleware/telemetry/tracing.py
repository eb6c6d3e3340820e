"""Trace export, which exists only when the environment names an OTLP endpoint or the console."""

import atexit
import os
import queue
import threading
import time
import traceback
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from ..errors import TelemetryError, summary
from ..fibers import off_loop
from ..logs import safe_logger
from .resource import resource, sdk_disabled

logger = safe_logger(__name__)


class Tracing:
    """Sends spans to the app's global provider once it has set one, and to a private provider until then."""

    _flushed: threading.Event

    def __init__(self) -> None:
        from opentelemetry import propagate

        self._propagate = propagate
        self._ours = None if _apps_provider() else _exporting_provider()
        self._tracer: tuple[object, trace.Tracer] | None = None
        # The flusher starts now, since Python 3.12 starts no thread during exit.
        self._start_flusher()
        os.register_at_fork(after_in_child=self._start_flusher)
        atexit.register(flush_traces)

    def tracer(self) -> trace.Tracer:
        provider = _apps_provider() or self._ours
        if self._tracer is None or self._tracer[0] is not provider:
            self._tracer = provider, trace.get_tracer("mainline_middleware", tracer_provider=provider)
        return self._tracer[1]

    def end(self, span: trace.Span) -> None:
        if _apps_provider() is None:
            span.end()
        else:  # The app's provider may block, by exporting each span as it ends.
            off_loop(span.end, time.time_ns())

    def inject(self, context: Context) -> dict[str, str]:
        carrier: dict[str, str] = {}
        self._propagate.inject(carrier, context)
        return carrier

    def extract(self, carrier: object) -> Context:
        """Return the sender's trace context. Any producer can write a message, so bad fields are ignored."""
        fields = carrier.items() if isinstance(carrier, dict) else ()
        return self._propagate.extract({name: value for name, value in fields if isinstance(value, str)})

    def flush(self, timeout: float) -> None:
        # Callers share the deadline of a flush that is still hanging, so that their waits do not add up.
        if self._flushed.is_set():
            self._flushed, self._flush_by = threading.Event(), time.monotonic() + timeout
            self._flushes.put(self._flushed)
        self._flushed.wait(max(0.0, min(timeout, self._flush_by - time.monotonic())))

    def _start_flusher(self) -> None:
        self._flushes: queue.Queue[threading.Event] = queue.Queue()
        self._flush_by = 0.0
        self._flushed = threading.Event()
        self._flushed.set()
        threading.Thread(target=self._flush_on, args=[self._flushes], name="trace-flush", daemon=True).start()

    def _flush_on(self, requests: "queue.Queue[threading.Event]") -> None:
        # This runs on a thread that can be abandoned, because the SDK's force_flush ignores its timeout.
        while flushed := requests.get():
            for provider in (_apps_provider(), self._ours):
                try:
                    getattr(provider, "force_flush", bool)()
                except Exception:
                    logger.exception("Traces could not be flushed.")
            flushed.set()


def _apps_provider() -> trace.TracerProvider | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def _setting(name: str) -> str:
    environ = os.environ
    return (
        environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    ).strip()


def _exporters() -> set[str]:
    """The names in OTEL_TRACES_EXPORTER, with "otlp" only if it has an endpoint."""
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace("otlp_proto_http", "otlp")
    names = {name.strip() for name in listed.split(",")} - {""} or {"otlp"}
    if "none" in names:
        return set()
    return names if _setting("ENDPOINT") else names & {"console"}


def _exporting_provider() -> Any:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    # The SDK's own exit handler retries a dead collector for up to half a minute.
    provider = TracerProvider(resource=resource(), shutdown_on_exit=False)
    for name in sorted(_exporters()):
        if name == "otlp":
            provider.add_span_processor(BatchSpanProcessor(_otlp_exporter()))
        elif name == "console":
            provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
        else:
            logger.warning(
                "OTEL_TRACES_EXPORTER names %r, which gets no spans unless the app sets a tracer provider "
                "for it. Only otlp and console are built in.",
                name,
            )
    return provider


def _otlp_exporter() -> Any:
    if (protocol := _setting("PROTOCOL")) not in ("", "http/protobuf"):
        raise TelemetryError(
            f"Traces cannot be exported over {protocol!r}. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf "
            "(collectors take it on port 4318), or set your own tracer provider before making the broker."
        )
    if not _setting("ENDPOINT").lower().startswith(("http://", "https://")):
        # Not quoted, since it may hold a password.
        raise TelemetryError(
            "The OTLP endpoint is not an HTTP URL. Write OTEL_EXPORTER_OTLP_ENDPOINT as http://HOST:4318."
        )
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()


_tracing: Tracing | None = None


def configured_tracing() -> Tracing | None:
    global _tracing
    if sdk_disabled() or not _exporters():
        return None
    if _tracing is None:
        try:
            _tracing = Tracing()
        except TelemetryError:
            raise
        except Exception as error:
            raise TelemetryError(f"Cannot set up tracing: {error}. Check the OTEL_* variables.") from error
    return _tracing


def flush_traces(timeout: float = 1.5) -> None:
    """Export the spans that have ended. Call it before `os._exit` or `exec`, which skip exit handlers.

    Args:
        timeout: The most seconds to wait for the collector.
    """
    if _tracing is not None:
        _tracing.flush(timeout)


def mark_failed(span: trace.Span, error: BaseException) -> None:
    # The SDK's record_exception would not mask secrets, and fails on an error whose __str__ raises.
    kind, text = type(error).__qualname__, summary(error)
    stack = "".join(traceback.format_tb(error.__traceback__))
    span.set_status(trace.StatusCode.ERROR, text)
    span.set_attribute("error.type", kind)
    span.add_event(
        "exception", {"exception.type": kind, "exception.message": text, "exception.stacktrace": stack}
    )
