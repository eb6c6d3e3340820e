"""Exports the metrics through a private MeterProvider, which feeds prometheus-client's shared registry.

The provider is never made the global one, so an app's own is neither replaced nor relied on. The SDK can read
counters and gauges from a callback at each scrape, but not histograms, so those go to prometheus-client
directly.
"""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import prometheus_client
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk import metrics as sdk
from prometheus_client.core import HistogramMetricFamily

from ..errors import TelemetryError
from . import instruments
from .instruments import Instrument
from .queues import QueueReading, Source, read_all
from .resource import resource, sdk_disabled
from .series import ATTEMPTS, BOUNDS, STATUSES, Histogram, HttpSeries, JobSeries, KindSeries, Table

_SCOPE = "mainline_middleware"
# Our labels are already bounded by the app's queues and kinds, so the SDK's default cap of 2,000 series would
# only drop real ones.
_SERIES_LIMIT = 1_000_000
_BUCKETS = [*map(str, BOUNDS), "+Inf"]


class Exporter:
    """The process's one prometheus-client collector, which all of its chains share."""

    def __init__(self) -> None:
        self.http: HttpSeries = Table(Histogram)
        self.sources: dict[object, Source] = {}
        self.lock = threading.RLock()
        self._jobs: dict[str, JobSeries] = {}
        self._readings: list[QueueReading] = []
        self._bridge = prometheus_client.CollectorRegistry()
        self._disabled = sdk_disabled()
        observables = (sdk.ObservableCounter, sdk.ObservableUpDownCounter, sdk.ObservableGauge)
        limits: Any = dict.fromkeys(observables, _SERIES_LIMIT)
        reader = PrometheusMetricReader(
            scope_info_enabled=False, registry=self._bridge, cardinality_limits=limits
        )
        self._provider = sdk.MeterProvider([reader], resource(), shutdown_on_exit=False)

    def job_series(self, prefix: str) -> JobSeries:
        if not isinstance(prefix, str) or not re.fullmatch(r"[a-z][a-z0-9]*([._][a-z0-9]+)*", prefix):
            raise TelemetryError(
                f"{prefix!r} cannot start a metric's name. Use lower-case words joined by _ or ., "
                "such as 'river' or 'acme.jobs'."
            )
        prefix = prefix.replace("_", ".")  # Prometheus spells both the same.
        with self.lock:
            if prefix not in self._jobs:
                self._jobs[prefix] = Table(KindSeries)
                self._create_instruments(prefix, self._jobs[prefix])
            return self._jobs[prefix]

    def _create_instruments(self, prefix: str, jobs: JobSeries) -> None:
        meter = self._provider.get_meter(_SCOPE)
        gauge = meter.create_observable_gauge
        observed: list[tuple[Instrument, Callable[..., object], Callable[..., object]]] = [
            (instruments.JOB_COUNT, meter.create_observable_counter, partial(_counts, jobs)),
            (instruments.JOB_ACTIVE, meter.create_observable_up_down_counter, partial(self._active, jobs)),
            (instruments.QUEUE_DEPTH, gauge, self._depths),
            (instruments.QUEUE_BUDGET, gauge, partial(self._gauge, "budget")),
            (instruments.QUEUE_OLDEST_AGE, gauge, partial(self._gauge, "oldest_age")),
            (instruments.JOB_STUCK, gauge, partial(self._gauge, "stuck")),
        ]
        for instrument, create, callback in observed:
            unit = "s" if instrument.unit == "seconds" else ""
            create(instrument.otel_name(prefix), [callback], unit, instrument.description)

    def _active(self, jobs: JobSeries, _: CallbackOptions) -> list[Observation]:
        active = Counter({reading.queue: 0 for reading in self._readings if reading.budget is not None})
        for (queue, _kind), series in jobs.copy().items():
            active[queue] += series.active
        return [Observation(count, {"queue": queue}) for queue, count in active.items()]

    def _depths(self, _: CallbackOptions) -> Iterator[Observation]:
        for reading in self._readings:
            for state, count in reading.depth.items():
                yield Observation(count, {"queue": reading.queue, "state": state})

    def _gauge(self, field: str, _: CallbackOptions) -> list[Observation]:
        values = ((reading.queue, getattr(reading, field)) for reading in self._readings)
        return [Observation(value, {"queue": queue}) for queue, value in values if value is not None]

    def _histograms(self) -> Iterator[HistogramMetricFamily]:
        yield _family(instruments.HTTP_DURATION, "", self.http.copy())
        for prefix, jobs in self._jobs.items():
            kinds = jobs.copy().items()
            durations = {
                (kind, queue, status): getattr(series, status)
                for (queue, kind), series in kinds
                for status in STATUSES
            }
            waits = {(kind, queue): series.wait for (queue, kind), series in kinds}
            yield _family(instruments.JOB_DURATION, prefix, durations)
            yield _family(instruments.JOB_WAIT, prefix, waits)

    def describe(self) -> list[prometheus_client.Metric]:
        """Declare no names, or the registry would refuse an app's own reader for its target_info."""
        return []

    def collect(self) -> list[prometheus_client.Metric]:
        if self._disabled:
            return []
        readings = read_all(self.sources.copy().values())
        # OpenTelemetry's reader passes data through one queue, so two scrapes at once would take each
        # other's.
        with self.lock:
            self._readings = readings
            if readings and not self._jobs:
                self.job_series(instruments.DEFAULT_PREFIX)
            return [*self._bridge.collect(), *(family for family in self._histograms() if family.samples)]


def _family(instrument: Instrument, prefix: str, all_series: dict[Any, Histogram]) -> HistogramMetricFamily:
    """The keys of `all_series` are label values, in the order of the instrument's labels."""
    name = instrument.prometheus_name(prefix)
    family = HistogramMetricFamily(name, instrument.description, labels=instrument.labels, unit="seconds")
    for values, series in all_series.items():
        counts, total = series.buckets[:], series.sum
        if any(counts):
            buckets = list(zip(_BUCKETS, accumulate(counts), strict=True))
            family.add_metric([str(value) for value in values], buckets, total)
    return family


def _counts(jobs: JobSeries, _: CallbackOptions) -> Iterator[Observation]:
    for (queue, kind), series in jobs.copy().items():
        for status in STATUSES:
            for attempt, count in zip(ATTEMPTS, getattr(series, status).attempts, strict=True):
                if count:
                    yield Observation(
                        count, {"queue": queue, "kind": kind, "status": status, "attempt": attempt}
                    )


_exporter: Exporter | None = None
_creating = threading.Lock()


def exporter() -> Exporter:
    global _exporter
    with _creating:
        if _exporter is None:
            try:
                created = Exporter()
                prometheus_client.REGISTRY.register(created)  # type: ignore[arg-type,unused-ignore]
            except Exception as error:
                raise TelemetryError(
                    f"Cannot set up metrics: {error}. Check the OTEL_* variables."
                ) from error
            _exporter = created
        return _exporter


def watch_queues(read: Source) -> Callable[[], None]:
    """Feed the queue gauges from a function of your own. Only other brokers need this.

    Args:
        read: Called at each scrape, and returns a `QueueReading` for each queue. If it raises, the error is
            logged and the scrape goes on without its gauges.

    Returns:
        A function that removes `read` again.
    """
    sources, key = exporter().sources, object()
    sources[key] = read

    def stop() -> None:
        sources.pop(key, None)

    return stop


def _after_fork() -> None:
    global _creating
    _creating = threading.Lock()
    if _exporter is not None:
        _exporter.lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
