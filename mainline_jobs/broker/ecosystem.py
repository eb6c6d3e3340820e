"""Fitting Dramatiq's own middleware to our broker, which is built differently from Dramatiq's."""

import os
from collections.abc import Iterable
from typing import Any

import dramatiq
import prometheus_client.values
from dramatiq.middleware import (
    AgeLimit,
    AsyncIO,
    Callbacks,
    GroupCallbacks,
    Pipelines,
    Retries,
    ShutdownNotifications,
    TimeLimit,
)
from dramatiq.results import ResultBackend, Results

from mainline_jobs.errors import ConfigurationError
from mainline_jobs.execution.expiry import Expiry
from mainline_jobs.model import ATTEMPTS
from mainline_middleware import Chain

_IN_THE_CHAIN = (AsyncIO, ShutdownNotifications, TimeLimit)
# Two of any of these would do the work twice, so one that the app adds replaces the broker's own.
_ONE_OF_EACH = (AgeLimit, Callbacks, GroupCallbacks, Pipelines, Results, Retries)


def default_middleware() -> list[dramatiq.Middleware]:
    return [Expiry(), Callbacks(), Pipelines(), Retries(max_retries=ATTEMPTS - 1)]


def adapt(
    new: dramatiq.Middleware, present: Iterable[dramatiq.Middleware], backend: ResultBackend
) -> dramatiq.Middleware:
    """Return the middleware to install when the app adds `new`."""
    if isinstance(new, Chain) and any(isinstance(one, Chain) for one in present):
        raise ConfigurationError("this broker has its chain already. Use broker.chain.add_layer(layer).")
    if type(new) is AgeLimit:
        return Expiry(max_age=new.max_age)  # type: ignore[no-untyped-call, unused-ignore]
    if isinstance(new, Results) and new.backend is None:
        new.backend = backend
    return new


def replaced_by(
    new: dramatiq.Middleware, present: Iterable[dramatiq.Middleware]
) -> list[dramatiq.Middleware]:
    same_sort = tuple(one for one in _ONE_OF_EACH if isinstance(new, one))
    return [old for old in present if isinstance(old, same_sort)]


def anchor_among(middleware: Iterable[dramatiq.Middleware], anchor: Any) -> Any:
    """Translate a `before=` or `after=` that names a middleware whose work the chain does here."""
    # Prometheus is recognised by its module's name, because importing that module creates a folder.
    prometheus = getattr(anchor, "__module__", None) == "dramatiq.middleware.prometheus"
    absent = prometheus and not any(isinstance(one, anchor) for one in middleware)
    return Chain if absent or anchor in _IN_THE_CHAIN else anchor


def follow_multiprocess_setting() -> None:
    """Make prometheus-client read its environment again, after middleware may have changed it.

    Dramatiq's Prometheus middleware sets PROMETHEUS_MULTIPROC_DIR at boot, and serves the files in that
    folder from another process. The client reads the variable only when it is imported, which our own metrics
    have already done by then.
    """
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        prometheus_client.values.ValueClass = prometheus_client.values.get_value_class()  # type: ignore[no-untyped-call]
