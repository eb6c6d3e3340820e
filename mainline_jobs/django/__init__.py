"""The Django app. With "mainline_jobs.django" in INSTALLED_APPS, `broker` here is the project's broker."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mainline_jobs.broker import Broker

    broker: Broker  # Set when Django loads the app.
else:

    def __getattr__(name: str) -> object:
        if name != "broker":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mainline_jobs.errors import ConfigurationError

        raise ConfigurationError(
            'there is no broker yet. Add "mainline_jobs.django" to INSTALLED_APPS, '
            "and import this after django.setup(), as from an app's jobs.py."
        )
