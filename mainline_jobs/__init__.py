"""Background jobs on Dramatiq and PostgreSQL, where one kind of job can never starve another."""

from mainline_jobs.actors import actor
from mainline_jobs.broker import Broker
from mainline_jobs.broker.awaiting import Actor, SentMessage
from mainline_jobs.errors import (
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    MainlineError,
    MessageError,
    OptionError,
    RoutingError,
    SchemaError,
)
from mainline_jobs.model import Timings
from mainline_jobs.routing import Registry, registry
from mainline_middleware import Snooze, current_job

__all__ = [
    "Actor",
    "Broker",
    "ConfigurationError",
    "DatabaseError",
    "DatabaseUnavailable",
    "MainlineError",
    "MessageError",
    "OptionError",
    "Registry",
    "RoutingError",
    "SchemaError",
    "SentMessage",
    "Snooze",
    "Timings",
    "actor",
    "current_job",
    "registry",
]
