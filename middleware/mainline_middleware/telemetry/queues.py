"""What a broker or a worker reports about its queues."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..logs import safe_logger

logger = safe_logger(__name__)


@dataclass(frozen=True)
class QueueReading:
    """One queue's gauges at one moment, for `watch_queues`. None, or an empty `depth`, leaves a gauge out.

    Attributes:
        queue: The queue's name.
        budget: Its threads in this process.
        depth: How many jobs it has, by state.
        oldest_age: How many seconds its oldest ready job has waited.
        stuck: How many of its jobs are past their time limit and cannot be interrupted.
    """

    queue: str
    budget: int | None
    depth: Mapping[str, int]
    oldest_age: float | None
    stuck: int | None = None


Source = Callable[[], Iterable[QueueReading]]


def read_all(sources: Iterable[Source]) -> list[QueueReading]:
    """One reading for each queue: each of its values comes from the first source that has it."""
    readings: dict[str, QueueReading] = {}
    for source in sources:
        try:
            for reading in source():
                readings[reading.queue] = _merge(readings.get(reading.queue, reading), reading)
        except Exception:
            # The scrape goes on, because the other metrics matter most during a database outage.
            logger.exception("Queue gauges are missing from this scrape: their source failed.")
    return list(readings.values())


def _merge(first: QueueReading, second: QueueReading) -> QueueReading:
    return QueueReading(
        first.queue,
        second.budget if first.budget is None else first.budget,
        first.depth or second.depth,
        second.oldest_age if first.oldest_age is None else first.oldest_age,
        second.stuck if first.stuck is None else first.stuck,
    )
