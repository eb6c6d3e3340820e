"""A route for every actor of a Python package."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DECLARES_AN_ACTOR = re.compile(rb"^@(\w+\.)*(actor|task)\b", re.MULTILINE)
_TESTS = re.compile(r"\.(tests?|test_\w*|conftest)(\.|$)")


@dataclass(frozen=True)
class Package:
    name: str
    queue: str
    exclude: tuple[str, ...]  # Kinds and modules.
    place: str

    def covers(self, kind: str, module: str) -> bool:
        """A Django task's kind is its dotted path, so the kind alone may tell."""
        return _is_within(self.name, kind, module) and not any(
            kind == name or _is_within(name, kind, module) for name in self.exclude
        )

    def unimported(self) -> Iterator[str]:
        """Its modules that declare actors, and that this process has not imported.

        A sender may have, and no worker would run its jobs. The source is only read, since importing every
        module of a package is not safe.
        """
        for folder in getattr(sys.modules.get(self.name), "__path__", ()):
            for path in sorted(Path(folder).rglob("*.py")):
                parts = path.relative_to(folder).with_suffix("").parts
                inner = "".join(f".{part}" for part in parts).removesuffix(".__init__")
                module = self.name + inner
                if module in sys.modules or _TESTS.search(inner) or not self.covers("", module):
                    continue
                if all(part.isidentifier() for part in parts) and _DECLARES_AN_ACTOR.search(
                    path.read_bytes()
                ):
                    yield module


def _is_within(package: str, kind: str, module: str) -> bool:
    return f"{module}.".startswith(f"{package}.") or kind.startswith(f"{package}.")
