"""The MAINLINE_JOBS setting, which most projects leave out."""

from dataclasses import dataclass, fields

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS

from mainline_jobs.errors import ConfigurationError, nearest


@dataclass(frozen=True)
class JobSettings:
    database: str = DEFAULT_DB_ALIAS
    metric_prefix: str = "river"


def read_settings() -> JobSettings:
    given = getattr(settings, "MAINLINE_JOBS", {})
    if not isinstance(given, dict):
        raise ConfigurationError('MAINLINE_JOBS is a dict, such as {"DATABASE": "default"}.')
    known = [field.name.upper() for field in fields(JobSettings)]
    for key, value in given.items():
        if key not in known:
            fix = nearest(str(key).upper(), known) or f" It takes {' and '.join(known)}."
            raise ConfigurationError(f"MAINLINE_JOBS has no key {key!r}.{fix}")
        if not isinstance(value, str):
            raise ConfigurationError(f"MAINLINE_JOBS[{key!r}] is a string, not a {type(value).__name__}.")
    found = JobSettings(**{key.lower(): value for key, value in given.items()})
    if found.database not in (aliases := [DEFAULT_DB_ALIAS, *settings.DATABASES]):
        fix = nearest(found.database, aliases) or " Give one of its aliases."
        raise ConfigurationError(f"MAINLINE_JOBS['DATABASE'] is not in DATABASES.{fix}")
    return found
