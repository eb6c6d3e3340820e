"""Parsing a database URL, in any form that libpq takes. No error here ever quotes the password."""

import os
import re

import psycopg2
from psycopg2.extensions import parse_dsn

from mainline_jobs.errors import ConfigurationError

_EXAMPLE = "Give postgresql://user:password@host:5432/database, or libpq's key=value form."
_ESCAPE = "In a URL, percent-encode any @ / ? # % & or space in the password."
# libpq reads these only while it connects, where a bad one looks like an outage.
_WHOLE_NUMBERS = (
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
)


def resolve(url: str | None) -> dict[str, str]:
    """Return the connection parameters of `url`, or of DATABASE_URL if it is None."""
    if not isinstance(url, str | None):
        raise ConfigurationError(f"the database URL is a {type(url).__name__}, not a string. {_EXAMPLE}")
    text = (os.environ.get("DATABASE_URL", "") if url is None else url).strip()
    if not text:
        raise ConfigurationError(
            "no database is given. Set DATABASE_URL or pass Broker(url); "
            "`mainline-jobs local -- COMMAND` runs a command against a private one."
        )
    if driver := re.match(r"postgres(?:ql)?(\+\w+)://", text):
        raise ConfigurationError(f"the database URL names a driver. Remove {driver[1]!r} from its scheme.")
    try:
        parameters: dict[str, str] = parse_dsn(text)
    except (psycopg2.ProgrammingError, ValueError) as error:
        # libpq's message quotes the text that it stumbled on, which may be the password.
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        if "@" in (query := text.partition("?")[2]) or "password=" in query:
            unknown = None  # What looks like a parameter may be the rest of a password.
        fix = f"Remove {unknown[1]!r}, which libpq does not know." if unknown else f"{_EXAMPLE} {_ESCAPE}"
        raise ConfigurationError(f"the database URL cannot be read. {fix}") from None

    # After an unescaped @ or /, part of the password ends up in one of these, which libpq quotes in errors.
    has_password_part = (
        "@" in parameters.get("host", "")[1:] and not parameters["host"].startswith("/"),
        not re.fullmatch(r"[\d,]*", parameters.get("port", "")),
        "://" in text and "@" in parameters.get("dbname", "") and "%40" not in text.rpartition("/")[2],
    )
    if any(has_password_part):
        raise ConfigurationError(f"the database URL's host or port cannot be read. {_ESCAPE}")
    for name in _WHOLE_NUMBERS:
        if not re.fullmatch(r"\s*[-+]?\d{1,9}\s*", parameters.get(name, "0")):
            raise ConfigurationError(f"the database URL's {name} is not a whole number.")
    return parameters


def is_parameter(name: str) -> bool:
    """Whether libpq has a connection parameter of this name."""
    try:
        return name in parse_dsn(f"{name}=1")
    except psycopg2.ProgrammingError:
        return False


def rotations(parameters: dict[str, str]) -> list[dict[str, str]]:
    """Return a copy of the parameters for each host, with that host first.

    libpq tries the next host when one refuses. But only its blocking connect does so when a host is silent,
    so `Connection` tries each copy in turn.
    """
    lists = {key: parameters[key].split(",") for key in ("host", "hostaddr", "port") if key in parameters}
    return [
        parameters | {key: ",".join(items[n:] + items[:n]) for key, items in lists.items()}
        for n in range(max(map(len, lists.values()), default=1))
    ]
