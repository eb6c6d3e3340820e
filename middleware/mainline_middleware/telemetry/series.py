"""The counts behind the metrics. They are plain numbers, for speed.

One call of OpenTelemetry's SDK would cost more than the whole chain. The counts are exact without a lock.
CPython 3.11 to 3.14 hands the GIL to another thread only at a call or at a loop's end, and `+=` on an int or
a float in a slot or a list has neither. A free-threaded build would need a lock.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 180.0, 300.0, 600.0, 1200.0, 3600.0),
)
STATUSES = ("ok", "error", "snoozed", "cancelled")
ATTEMPTS = ("1", "2", ">=3")


class Histogram:
    __slots__ = ("buckets", "sum")

    def __init__(self) -> None:
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def record(self, seconds: float) -> None:
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds


class StatusSeries(Histogram):
    """The durations of the jobs that ended one way, and their count for each of ATTEMPTS."""

    __slots__ = ("attempts",)

    def __init__(self) -> None:
        super().__init__()
        self.attempts = [0] * len(ATTEMPTS)


class KindSeries:
    """Everything measured about one kind in one queue."""

    __slots__ = ("active", "cancelled", "error", "ok", "snoozed", "wait")

    def __init__(self) -> None:
        self.active = 0
        self.wait = Histogram()
        self.ok = StatusSeries()
        self.error = StatusSeries()
        self.snoozed = StatusSeries()
        self.cancelled = StatusSeries()


class Table(dict[K, V], Generic[K, V]):
    """A defaultdict in which two threads that both miss a key get the same value."""

    def __init__(self, create: Callable[[], V]) -> None:
        self._create = create

    def __missing__(self, key: K) -> V:
        return self.setdefault(key, self._create())


JobSeries = Table[tuple[str, str], KindSeries]  # By queue and kind.
HttpSeries = Table[tuple[str, int, str], Histogram]  # By method, status code and route.
