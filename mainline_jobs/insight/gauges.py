"""The gauges that only the database can give, for the dashboard's /metrics. The alert rules rely on them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mainline_jobs.errors import MainlineError
from mainline_jobs.insight.queues import gather
from mainline_jobs.store import Database

logger = logging.getLogger(__name__)


class Gauges(Collector):
    def __init__(self, database: Database, prefix: str) -> None:
        self.database = database
        self.prefix = prefix.replace(".", "_")

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering would collect, and so need the database."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up = (f"{self.prefix}_database_up", "Whether the database could be read for this scrape.")
        try:
            queues = gather(self.database, None, count=False)
        except MainlineError as error:
            logger.warning("The workers and running jobs are missing from this scrape: %s", error)
            yield GaugeMetricFamily(*up, value=0)
            return
        workers = GaugeMetricFamily(
            f"{self.prefix}_queue_workers", "Live workers that serve the queue.", labels=["queue"]
        )
        running = GaugeMetricFamily(
            f"{self.prefix}_queue_running", "Threads held, across all workers.", labels=["queue", "kind"]
        )
        for name, queue in queues.items():
            workers.add_metric([name], len(queue.serving))
            idle = {kind: 0 for kind, route in queue.routes.items() if route.queue == name}
            for kind, threads in (idle | queue.holders).items():
                running.add_metric([name, kind], threads)
        yield from (GaugeMetricFamily(*up, value=1), workers, running)


@contextmanager
def registered(database: Database, prefix: str) -> Iterator[None]:
    """Add the gauges to prometheus-client's shared registry, for the length of a `with` block."""
    gauges = Gauges(database, prefix)
    prometheus_client.REGISTRY.register(gauges)
    try:
        yield
    finally:
        prometheus_client.REGISTRY.unregister(gauges)
