"""The MAINLINE_JOBS setting, which most projects leave out."""

from dataclasses import dataclass, field, fields

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS

from mainline_jobs.errors import ConfigurationError, nearest
from mainline_jobs.model import Timings


@dataclass(frozen=True)
class JobSettings:
    database: str = DEFAULT_DB_ALIAS
    metric_prefix: str = "river"
    shards: tuple[str, ...] = ()
    timings: Timings = field(default_factory=Timings)


def read_settings() -> JobSettings:
    given = getattr(settings, "MAINLINE_JOBS", {})
    if not isinstance(given, dict):
        raise ConfigurationError('MAINLINE_JOBS is a dict, such as {"DATABASE": "default"}.')
    known = [one.name.upper() for one in fields(JobSettings)]
    for key, value in given.items():
        if key not in known:
            fix = nearest(str(key).upper(), known) or f" It takes {', '.join(known)}."
            raise ConfigurationError(f"MAINLINE_JOBS has no key {key!r}.{fix}")
        if key == "TIMINGS" and not isinstance(value, Timings):
            raise ConfigurationError(
                f"MAINLINE_JOBS['TIMINGS'] is a mainline_jobs.Timings, not a {type(value).__name__}. "
                "For example, give Timings(keep=timedelta(days=1))."
            )
        if key not in ("SHARDS", "TIMINGS") and not isinstance(value, str):
            raise ConfigurationError(f"MAINLINE_JOBS[{key!r}] is a string, not a {type(value).__name__}.")
    if "SHARDS" in given:
        given = given | {"SHARDS": _shards(given)}
    found = JobSettings(**{key.lower(): value for key, value in given.items()})
    _check_alias("MAINLINE_JOBS['DATABASE']", found.database)
    return found


def _shards(given: dict[str, object]) -> tuple[str, ...]:
    if "DATABASE" in given:
        raise ConfigurationError("MAINLINE_JOBS has both DATABASE and SHARDS. Keep one of them.")
    if not (isinstance(shards := given["SHARDS"], list | tuple) and shards):
        raise ConfigurationError('MAINLINE_JOBS[\'SHARDS\'] is a list of aliases, such as ["eu", "us"].')
    for n, alias in enumerate(shards):
        _check_alias(f"MAINLINE_JOBS['SHARDS'][{n}]", alias)
    return tuple(shards)


def _check_alias(setting: str, alias: object) -> None:
    if alias not in (aliases := [DEFAULT_DB_ALIAS, *settings.DATABASES]):
        fix = nearest(alias, aliases) or " Give one of its aliases."
        raise ConfigurationError(f"{setting} is not in DATABASES.{fix}")
