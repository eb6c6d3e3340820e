"""The chain that every job runs through, and its telemetry. It works on any Dramatiq broker."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .asgi import AsgiMetrics, asgi_metrics_app
    from .chain import Chain
    from .errors import Cancelled, Panic, Snooze, Suspend, TelemetryError
    from .job import AsyncLayer, AsyncProceed, Job, Layer, Proceed, current_job
    from .logs import safe_logger
    from .safe_exceptions import tame
    from .telemetry.export import watch_queues
    from .telemetry.queues import QueueReading
    from .telemetry.server import add_health_check, metrics_app, serve_metrics
    from .telemetry.tracing import flush_traces
    from .wsgi import HttpMetrics

__all__ = [
    "AsgiMetrics",
    "AsyncLayer",
    "AsyncProceed",
    "Cancelled",
    "Chain",
    "HttpMetrics",
    "Job",
    "Layer",
    "Panic",
    "Proceed",
    "QueueReading",
    "Snooze",
    "Suspend",
    "TelemetryError",
    "add_health_check",
    "asgi_metrics_app",
    "current_job",
    "flush_traces",
    "metrics_app",
    "safe_logger",
    "serve_metrics",
    "tame",
    "watch_queues",
]

# Where those names are, the lightest module first. Each is imported at first use, so that a program which
# needs only `current_job` or an error does not wait for OpenTelemetry to load.
_MODULES = (
    *(".errors", ".job", ".logs", ".safe_exceptions", ".telemetry.queues", ".telemetry.export"),
    *(".telemetry.server", ".telemetry.tracing", ".chain", ".wsgi", ".asgi"),
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for path in _MODULES if name in __all__ else ():
            if hasattr(module := importlib.import_module(path, __name__), name):
                globals()[name] = value = getattr(module, name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
