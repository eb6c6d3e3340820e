"""Finding stored names that differ from a typed one only in case, spacing or the encoding of accents."""

import re
import unicodedata
from typing import Literal

from mainline_jobs.store.database import Database
from mainline_jobs.store.reading.rows import read, read_one

Named = Literal["tenant", "kind", "error"]

_SPACES = r"( |\t|\u00a0|\u202f|\u3000)"
# The LIKE only saves time: it rules out most names for far less than the regular expression costs.
_IS_ALIKE = 'lower(name COLLATE "C") LIKE %(letters)s AND name ~ %(pattern)s'
_SOURCES = {
    "tenant": """
        SELECT name COLLATE "C" FROM dramatiq.paused WHERE scope = 'tenant'
        UNION ALL SELECT tenant FROM dramatiq.stored_schedule UNION ALL SELECT tenant FROM dramatiq.queue
    """,
    "kind": """
        SELECT kind COLLATE "C" FROM dramatiq.route UNION ALL SELECT kind FROM dramatiq.stored_schedule
        UNION ALL SELECT kind COLLATE "C" FROM dramatiq.queue
    """,
    # One branch for each index that has such jobs.
    "error": """
        SELECT error_type FROM dramatiq.queue WHERE state = 'rejected' AND NOT cancelled
        UNION ALL SELECT error_type FROM dramatiq.queue WHERE hold IS NOT NULL
        UNION ALL SELECT error_type FROM dramatiq.queue WHERE state = 'queued' AND hold IS NULL
    """,
}


def ascii_like_pattern(text: str) -> str:
    """Return a LIKE pattern for any lower-case text that has this one's ASCII letters and digits in order."""
    return "%".join(["", *re.findall("[A-Za-z0-9]+", text), ""]).lower()


def loose_pattern(text: str) -> str:
    """Return a PostgreSQL regular expression that matches `text` in spite of those differences.

    It lists each letter's forms, since the "C" collation ignores case only for ASCII.
    """
    return "".join(map(_either_way, unicodedata.normalize("NFC", " ".join(text.split()))))


def _either_way(letter: str) -> str:
    if letter == " ":
        return f"{_SPACES}+"
    cases = {letter, letter.lower(), letter.upper()}
    ways = cases | {unicodedata.normalize("NFD", one) for one in cases}
    return f"({'|'.join(map(re.escape, sorted(ways)))})"


def exists(database: Database, sort: Named, name: str) -> bool:
    sql = f"SELECT EXISTS (SELECT FROM ({_SOURCES[sort]}) AS known (name) WHERE name = %(name)s)"
    return read_one(database, bool, sql, name=name)


def first_alike(database: Database, sort: Named, name: str, tidy: str) -> str | None:
    """Return the first stored name found that equals `name` or `tidy`, or matches `tidy` loosely."""
    sql = f"""
        SELECT name FROM ({_SOURCES[sort]}) AS known (name)
        WHERE name IN %(exact)s OR {_IS_ALIKE} LIMIT 1
    """
    return next(iter(read(database, str, sql, exact=tuple({name, tidy}), **_patterns(tidy))), None)


def alike(database: Database, sort: Named, name: str) -> list[str]:
    """Return up to two stored names that match this one loosely."""
    sql = f"SELECT DISTINCT name FROM ({_SOURCES[sort]}) AS known (name) WHERE {_IS_ALIKE} LIMIT 2"
    return read(database, str, sql, **_patterns(name))


def _patterns(name: str) -> dict[str, str]:
    return {
        "letters": ascii_like_pattern(unicodedata.normalize("NFC", name)),
        "pattern": f"^{_SPACES}*{loose_pattern(name)}{_SPACES}*$",
    }
