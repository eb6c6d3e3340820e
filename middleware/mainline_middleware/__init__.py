"""The chain that every job runs through, and its telemetry. It works on any Dramatiq broker."""

from .asgi import AsgiMetrics, asgi_metrics_app
from .chain import Chain
from .errors import Cancelled, Panic, Snooze, Suspend, TelemetryError
from .job import AsyncLayer, AsyncProceed, Job, Layer, Proceed, current_job
from .logs import safe_logger
from .taming import tame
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
