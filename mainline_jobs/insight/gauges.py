"""The gauges that only the database can give, for the dashboard's /metrics. The alert rules rely on them."""

import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mainline_jobs.errors import MainlineError
from mainline_jobs.insight.queues import QueueFacts, gather
from mainline_jobs.store import Database
from mainline_middleware.telemetry import instruments

logger = logging.getLogger(__name__)

Queues = Mapping[str, QueueFacts]

_ONE_SCRAPE = threading.Lock()  # The registry is shared, so two at once would each show both sets of gauges.


def read_within(database: Database, seconds: float) -> Queues | None:
    """None if the database cannot be read in time. A scrape that timed out would blame the dashboard."""
    answer: Future[Queues] = Future()

    def read() -> None:
        try:
            answer.set_result(gather(database))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=read, name="mainline-scrape", daemon=True).start()
    try:
        return answer.result(seconds)
    except (MainlineError, TimeoutError) as error:
        logger.warning(
            "The queues are missing from this scrape: %s", str(error) or "the database is too slow"
        )
        return None


class Gauges(Collector):
    def __init__(self, queues: Queues | None, prefix: str) -> None:
        self.queues = queues
        self.prefix = prefix

    def describe(self) -> list[GaugeMetricFamily]:
        """With no names to claim, it cannot clash with an app's own collectors."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up, workers, running = (
            GaugeMetricFamily(one.prometheus_name(self.prefix), one.description, labels=one.labels)
            for one in (instruments.DATABASE_UP, instruments.QUEUE_WORKERS, instruments.QUEUE_RUNNING)
        )
        up.add_metric([], int(self.queues is not None))
        if (queues := self.queues) is None:
            yield up
            return
        for name, queue in queues.items():
            workers.add_metric([name], len(queue.serving))
            idle = {kind: 0 for kind, route in queue.routes.items() if route.queue == name}
            for kind, threads in (idle | queue.in_use).items():
                running.add_metric([name, kind], threads)
        yield from (up, workers, running)


@contextmanager
def registered(queues: Queues | None, prefix: str) -> Iterator[None]:
    """Add the gauges to prometheus-client's shared registry, for the length of a `with` block."""
    gauges = Gauges(queues, prefix)
    with _ONE_SCRAPE:
        prometheus_client.REGISTRY.register(gauges)
        try:
            yield
        finally:
            prometheus_client.REGISTRY.unregister(gauges)
