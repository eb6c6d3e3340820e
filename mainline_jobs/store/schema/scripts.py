"""The files under store/sql, as the statements that `migrate` runs."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

SQL = Path(__file__).parent.parent / "sql"

_TOKEN = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'|\"[^\"]*\"|(\$\w*\$).*?\1|;|[^-/'\"$;]+|.", re.DOTALL)
_DEFINITION = re.compile(
    r"CREATE\s+(?:OR\s+REPLACE\s+)?(FUNCTION|PROCEDURE|TYPE|VIEW|(?:CONSTRAINT )?TRIGGER)"
    r"\s+(?:dramatiq\.)?(\w+)"
)
# The order in which they are installed, so that neither files nor definitions need one.
_SORTS = ("type", "routine", "view", "trigger", "other")


@dataclass(frozen=True)
class Step:
    """One statement of a migration."""

    version: int
    script: str
    sql: str

    @cached_property
    def digest(self) -> str:
        return _digest(f"{self.version} {self.script} {self.sql}")

    @property
    def builds(self) -> str | None:
        """The name of the index that this statement builds concurrently, if any."""
        found = re.match(
            r"CREATE\s+(?:UNIQUE\s+)?INDEX\s+CONCURRENTLY\s+(?:IF NOT EXISTS\s+)?(\w+)", self.sql
        )
        return found[1] if found else None

    @property
    def drops(self) -> str | None:
        """The name of the index that this statement drops concurrently, if any."""
        found = re.match(r"DROP\s+INDEX\s+CONCURRENTLY\s+(?:IF EXISTS\s+)?dramatiq\.(\w+)", self.sql)
        return found[1] if found else None

    @property
    def late(self) -> bool:
        """Whether it must wait until the last release's routines are gone, and this one's are in."""
        return self.drops is not None or self.script.startswith("after_")


@dataclass(frozen=True)
class Definition:
    """One statement from sql/functions. One that creates nothing, such as a REVOKE, is "other"."""

    sort: str
    name: str
    sql: str

    @property
    def key(self) -> str:
        return f"{self.sort}:{self.name}"


@dataclass(frozen=True)
class Release:
    """The schema that one release wants."""

    version: int
    steps: tuple[Step, ...]
    definitions: tuple[Definition, ...]

    @cached_property
    def digests(self) -> dict[str, str]:
        """A digest for each name that is defined. Overloads share one."""
        texts: dict[str, str] = {}
        for definition in self.definitions:
            texts[definition.key] = texts.get(definition.key, "") + definition.sql
        return {key: _digest(text) for key, text in texts.items()}


@cache
def read(folder: Path, version: int) -> Release:
    steps = [
        Step(int(script.parent.name), script.name, sql)
        for script in sorted(folder.glob("migrations/*/*.sql"))
        for sql in statements(script)
    ]
    definitions = [
        _definition(sql) for script in sorted(folder.glob("functions/*.sql")) for sql in statements(script)
    ]
    definitions.sort(key=lambda definition: _SORTS.index(definition.sort))
    return Release(version, tuple(steps), tuple(definitions))


def text(name: str) -> str:
    return (SQL / name).read_text(encoding="utf-8").strip().removesuffix(";")


def statements(script: Path) -> Iterator[str]:
    """Yield a script's statements, without the comments that are outside quotes and routines' bodies."""
    parts: list[str] = []
    for token in _TOKEN.finditer(script.read_text(encoding="utf-8") + "\n;"):
        if token[0] == ";":
            if statement := "".join(parts).strip():
                yield statement
            parts = []
        elif not token[0].startswith(("--", "/*")):
            parts.append(token[0])


def _definition(sql: str) -> Definition:
    if not (found := _DEFINITION.match(sql)):
        return Definition("other", "", sql)
    sort = "routine" if found[1] in ("FUNCTION", "PROCEDURE") else found[1].split()[-1].lower()
    return Definition(sort, found[2], "CREATE " + sql[found.start(1) :])


def _digest(sql: str) -> str:
    return hashlib.sha256(" ".join(sql.split()).encode()).hexdigest()[:16]
