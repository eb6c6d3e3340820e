"""What Dramatiq's own middleware expects of a broker, where ours is built differently."""

import os
from collections.abc import Iterable
from typing import Any

import dramatiq
import prometheus_client.values
from dramatiq.middleware import AsyncIO, ShutdownNotifications, TimeLimit

from mainline_middleware import Chain

_IN_THE_CHAIN = (AsyncIO, ShutdownNotifications, TimeLimit)


def anchor_among(middleware: Iterable[dramatiq.Middleware], anchor: Any) -> Any:
    """For `before=` and `after=`: the chain stands in for the default middleware whose work it does."""
    # By its module's name, because importing that makes a folder, and Dramatiq 2 no longer does so itself.
    prometheus = getattr(anchor, "__module__", None) == "dramatiq.middleware.prometheus"
    absent = prometheus and not any(isinstance(one, anchor) for one in middleware)
    return Chain if absent or anchor in _IN_THE_CHAIN else anchor


def follow_multiprocess_setting() -> None:
    """Make prometheus-client read its environment again, once middleware has had its turn to change it.

    Dramatiq's Prometheus asks for counts in files at boot, and serves those files from another process.
    The client looks only when it is first imported, which for our own metrics was before that.
    """
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        prometheus_client.values.ValueClass = prometheus_client.values.get_value_class()  # type: ignore[no-untyped-call]
