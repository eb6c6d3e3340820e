"""The definition of every metric. The exporters and the docs' reference are both built from these."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_PREFIX = "river"


@dataclass(frozen=True)
class Instrument:
    """One metric. Its `name` is OpenTelemetry's, where `{prefix}` stands for the broker's metric prefix."""

    name: str
    type: Literal["counter", "gauge", "histogram"]
    unit: Literal["", "seconds"]
    labels: tuple[str, ...]
    description: str

    def otel_name(self, prefix: str) -> str:
        return self.name.format(prefix=prefix)

    def prometheus_name(self, prefix: str) -> str:
        unit = f"_{self.unit}" if self.unit else ""
        return self.otel_name(prefix).replace(".", "_") + unit + ("_total" if self.type == "counter" else "")


# What each label holds. Every one has a bounded set of values, so that traffic cannot add series.
LABELS = {
    "queue": "The queue's name.",
    "kind": "The job's kind.",
    "status": "How the attempt ended: `ok`, `error`, `cancelled`, or `snoozed`, which includes a job that "
    "waits in a step and one that a shutdown interrupted.",
    "attempt": "`1`, `2` or `>=3`.",
    "state": "`ready`, `scheduled`, `blocked`, `retrying`, `running` or `dead`.",
    "http_request_method": "The request's method, or `_OTHER` for one that is not standard.",
    "http_response_status_code": "The response's status. A request that raised at any point counts as 500. "
    "Under ASGI, one whose client left before the response was complete counts as 499.",
    "http_route": "The route's template, such as `/widgets/<int:id>`, or `unmatched`. It is never the URL.",
}

JOB_COUNT = Instrument(
    "{prefix}.job.count", "counter", "", ("queue", "kind", "status", "attempt"), "Attempts that have ended."
)
JOB_DURATION = Instrument(
    "{prefix}.job.duration", "histogram", "seconds", ("kind", "queue", "status"), "How long attempts ran."
)
JOB_WAIT = Instrument(
    "{prefix}.job.wait",
    "histogram",
    "seconds",
    ("kind", "queue"),
    "How long jobs were ready before they started. A delay or a backoff does not count.",
)
JOB_ACTIVE = Instrument("{prefix}.job.active", "gauge", "", ("queue",), "Jobs running in this process.")
JOB_STUCK = Instrument(
    "{prefix}.job.stuck",
    "gauge",
    "",
    ("queue",),
    "Jobs that are past their time limit and cannot be interrupted.",
)
QUEUE_BUDGET = Instrument(
    "{prefix}.queue.budget", "gauge", "", ("queue",), "The queue's threads in one worker process."
)
QUEUE_DEPTH = Instrument(
    "{prefix}.queue.depth", "gauge", "", ("queue", "state"), "Jobs in the whole queue, by state."
)
QUEUE_OLDEST_AGE = Instrument(
    "{prefix}.queue.oldest_age",
    "gauge",
    "seconds",
    ("queue",),
    "How long the queue's oldest ready job has waited.",
)
QUEUE_WORKERS = Instrument(
    "{prefix}.queue.workers", "gauge", "", ("queue",), "Live workers that serve the queue."
)
QUEUE_RUNNING = Instrument(
    "{prefix}.queue.running", "gauge", "", ("queue", "kind"), "Jobs running, across all workers."
)
DATABASE_UP = Instrument(
    "{prefix}.database.up", "gauge", "", (), "1 if the database could be read for this scrape, and 0 if not."
)
HTTP_DURATION = Instrument(
    "http.server.request.duration",
    "histogram",
    "seconds",
    ("http_request_method", "http_response_status_code", "http_route"),
    "How long requests took, to the last byte of the response.",
)

# Which of them each sort of process serves.
WORKER = (
    *(JOB_COUNT, JOB_DURATION, JOB_WAIT, JOB_ACTIVE, JOB_STUCK),
    *(QUEUE_BUDGET, QUEUE_DEPTH, QUEUE_OLDEST_AGE),
)
DASHBOARD = (QUEUE_DEPTH, QUEUE_OLDEST_AGE, QUEUE_WORKERS, QUEUE_RUNNING, DATABASE_UP)
WEB_APP = (HTTP_DURATION,)
