"""Background jobs on Dramatiq and PostgreSQL, where one kind of job can never starve another."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mainline_jobs import step
    from mainline_jobs.actors import actor
    from mainline_jobs.broker import Broker
    from mainline_jobs.broker.awaiting import Actor, SentMessage
    from mainline_jobs.errors import (
        ConfigurationError,
        DatabaseError,
        DatabaseUnavailable,
        ErasureIncomplete,
        JobFinished,
        MainlineError,
        MessageError,
        NoSuchJob,
        OptionError,
        RoutingError,
        SchemaError,
        StepError,
    )
    from mainline_jobs.model import Timings
    from mainline_jobs.routing import Registry, registry
    from mainline_middleware import Cancelled, Snooze, current_job

__all__ = [
    "Actor",
    "Broker",
    "Cancelled",
    "ConfigurationError",
    "DatabaseError",
    "DatabaseUnavailable",
    "ErasureIncomplete",
    "JobFinished",
    "MainlineError",
    "MessageError",
    "NoSuchJob",
    "OptionError",
    "Registry",
    "RoutingError",
    "SchemaError",
    "SentMessage",
    "Snooze",
    "StepError",
    "Timings",
    "actor",
    "current_job",
    "registry",
    "step",
]

# Each name is imported from one of these at first use. The supervisor's process imports this package too, and
# must stay small, so it must never load the engine.
_MODULES = (
    "mainline_jobs.errors",
    "mainline_jobs.model",
    "mainline_jobs.routing",
    "mainline_middleware",
    "mainline_jobs.actors",
    "mainline_jobs.broker",
    "mainline_jobs.broker.awaiting",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "step":
            return importlib.import_module("mainline_jobs.step")
        for module in map(importlib.import_module, _MODULES if name in __all__ else ()):
            if hasattr(module, name):
                globals()[name] = value = getattr(module, name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
