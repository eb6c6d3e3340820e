"""What Prometheus reads: every queue's gauges, and the list of workers to scrape."""

import socket
from functools import partial

from flask import Blueprint, Response, current_app, jsonify, request

from mainline_jobs.insight import gauges
from mainline_jobs.store.reading import fleet
from mainline_jobs.web.pages import database
from mainline_middleware import QueueReading, metrics_app, watch_queues

blueprint = Blueprint("prometheus", __name__)

_SCRAPE_TIMEOUT = 10.0  # Prometheus's default, in seconds.


@blueprint.get("/metrics")
def metrics() -> Response:
    timeout = request.headers.get("X-Prometheus-Scrape-Timeout-Seconds", _SCRAPE_TIMEOUT, type=float)
    queues = gauges.read_within(database(), min(_SCRAPE_TIMEOUT, timeout) / 2)
    with gauges.registered(queues, current_app.config["METRIC_PREFIX"]):
        # The gauges are removed after the scrape, or an app that mounts the dashboard would serve them as its
        # own.
        stop = watch_queues(partial(_readings, queues or {}))
        try:
            return Response.force_type(metrics_app(), request.environ)  # type: ignore[arg-type,return-value]
        finally:
            stop()


def _readings(queues: gauges.Queues) -> list[QueueReading]:
    """Return each queue's depth and age. Only workers report a budget, so that budgets can be summed."""
    readings = []
    for name, queue in queues.items():
        depth = {state: jobs for state, jobs in queue.jobs.items() if state not in ("done", "cancelled")}
        oldest = queue.oldest("ready")
        readings.append(QueueReading(name, None, depth, max(oldest.age, 0.0) if oldest else 0.0))
    return readings


@blueprint.get("/discovery")
def discovery() -> Response:
    # A process has one address however many queues it serves, so duplicates are dropped.
    processes = dict.fromkeys(
        (group.host, group.metrics_address)
        for group in fleet.workers(database())
        if group.health != "gone" and group.metrics_address
    )
    on_loopback = {host for host, address in processes if _is_loopback(address)}
    # Prometheus can reach only its own host's loopback. If workers on several hosts listen on loopback, we
    # assume that Prometheus is on the dashboard's host.
    local = on_loopback.pop() if len(on_loopback) == 1 else socket.gethostname()
    return jsonify(
        [
            {"targets": [_target(host, address, local)], "labels": {"host": host}}
            for host, address in processes
        ]
    )


def _target(host: str, address: str, local: str) -> str:
    """Return the address that Prometheus should scrape for one worker.

    A worker on another host's loopback is listed by its host's name, so that the scrape fails and raises an
    alert.
    """
    listens_on, _, port = address.rpartition(":")
    by_name = listens_on in ("0.0.0.0", "[::]") or (_is_loopback(address) and host != local)
    return f"{host}:{port}" if by_name else address


def _is_loopback(address: str) -> bool:
    return address.startswith(("127.", "[::1]:", "localhost:"))
