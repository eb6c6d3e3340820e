"""The app as it ran before it had queues, for the demo. MAINLINE_ONE_POOL=arrival or fair chooses it."""

import os
from collections.abc import Iterable
from datetime import timedelta

from mainline_jobs import ConfigurationError, Registry, registry

SETTING = "MAINLINE_ONE_POOL"


class OnePool(Registry):
    """Routes every kind to one queue, which has as many threads as the nine have together."""

    def __init__(self, order: str) -> None:
        if order not in ("arrival", "fair"):
            raise ConfigurationError(f"{SETTING} is {order!r}. Set it to arrival or fair, or unset it.")
        super().__init__()
        super().add_queue("shared", budget=36, max_wait=timedelta(seconds=1), fair=order == "fair")

    def add_queue(self, name: str, budget: int, **limits: object) -> None:
        """Ignore the app's queues, since every kind goes to the shared one."""

    def add_kind(self, kind: str, queue: str, *, formerly: Iterable[str] = ()) -> None:
        super().add_kind(kind, "shared", formerly=formerly)


def chosen_registry() -> Registry:
    return OnePool(order) if (order := os.environ.get(SETTING)) else registry
