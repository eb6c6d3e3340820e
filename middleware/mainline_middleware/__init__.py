"""The chain that every job runs through, and its telemetry. It works on any Dramatiq broker."""

from .chain import Chain
from .errors import Cancelled, Panic, Snooze, TelemetryError
from .job import Job, Layer, Proceed, current_job
from .telemetry.export import watch_queues
from .telemetry.queues import QueueReading
from .telemetry.server import add_health_check, metrics_app, serve_metrics
from .telemetry.tracing import flush_traces
from .wsgi import HttpMetrics

__all__ = [
    "Cancelled",
    "Chain",
    "HttpMetrics",
    "Job",
    "Layer",
    "Panic",
    "Proceed",
    "QueueReading",
    "Snooze",
    "TelemetryError",
    "add_health_check",
    "current_job",
    "flush_traces",
    "metrics_app",
    "serve_metrics",
    "watch_queues",
]
