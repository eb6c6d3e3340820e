"""What to tell a Django project whose set-up does not suit its jobs. It never imports Django."""

import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

_APP = "mainline_jobs.django"
USE_MANAGE = f'With "{_APP}" in INSTALLED_APPS, run `manage.py jobs COMMAND`.'
MISSING = f"""\
This Django project has no "{_APP}" in INSTALLED_APPS. Without it:
- nothing renews Django's connections between jobs, so one database restart can fail every later job;
- async jobs wait for each other's ORM calls, on one thread;
- a send inside atomic() is not rolled back, unless it is in broker.using;
- tests send their jobs to the real database.
Add it, remove your own Broker() and django.setup(), and run `manage.py jobs COMMAND`."""


def has_the_app() -> bool:
    """Whether Django has loaded our app."""
    return _APP in sys.modules and "broker" in vars(sys.modules[_APP])


def lacks_the_app() -> bool:
    """Whether this process has Django's settings, and they are without our entry."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is None or not settings.configured or has_the_app():
        return False
    return not any(name.startswith(_APP) for name in settings.INSTALLED_APPS)


def advice() -> str:
    """For an error about a missing app or broker: a sentence with a leading space, or nothing."""
    if lacks_the_app():
        return f' In a Django project, add "{_APP}" to INSTALLED_APPS instead.'
    if os.path.exists("manage.py") or "DJANGO_SETTINGS_MODULE" in os.environ:
        return f" This looks like a Django project. {USE_MANAGE}"
    return ""


def is_about_setup(error: Exception) -> bool:
    """Whether Django raised it because a module was imported without django.setup()."""
    if (errors := sys.modules.get("django.core.exceptions")) is None:
        return False
    unconfigured = isinstance(error, errors.ImproperlyConfigured) and "settings are not configured" in str(
        error
    )
    return unconfigured or isinstance(error, errors.AppRegistryNotReady)


def typed_as(command: str | None, advice: str) -> str:
    """Rewrite the `mainline-jobs` commands in `advice` to use a framework's `command`, if there is one."""
    if command is None:
        return advice
    # The framework's command knows its app, and has no --app option.
    return advice.replace("`mainline-jobs ", f"`{command} ").replace(" --app MODULE`", "`")


def zone_warning(owner: str, options: Mapping[str, Any]) -> str | None:
    """A warning for a cron with no timezone, which ticks in UTC where a project may expect its TIME_ZONE."""
    if options.get("cron") is None or options.get("timezone") is not None or not has_the_app():
        return None
    if not (zone := sys.modules["django.conf"].settings.TIME_ZONE):
        return None
    winter, summer = (datetime(datetime.now(UTC).year, month, 1, tzinfo=ZoneInfo(zone)) for month in (1, 7))
    if not (winter.utcoffset() or summer.utcoffset()):
        return None
    return (
        f"{owner} has a cron and no timezone, so it ticks in UTC, although TIME_ZONE is {zone!r}. "
        'Give it timezone=settings.TIME_ZONE, or timezone="UTC" if that is meant.'
    )


def zone_warnings(actors: Mapping[str, Any]) -> list[str]:
    found = (zone_warning(f"actor {name!r}", actor.options) for name, actor in actors.items())
    return list(filter(None, found))
