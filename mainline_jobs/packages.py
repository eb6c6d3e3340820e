"""A route for every actor of a Python package."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DECLARES_AN_ACTOR = re.compile(rb"\n@(\w+\.)*(actor|task)\b")
_TESTS = re.compile(r"tests?|test_\w*|conftest")


@dataclass(frozen=True)
class Package:
    name: str
    queue: str
    exclude: tuple[str, ...]  # Kinds and modules.
    place: str

    def covers(self, kind: str, module: str) -> bool:
        """Whether this route applies. A Django task's kind is its dotted path, so the kind is matched too."""
        return _is_within(self.name, kind, module) and not any(
            kind == name or _is_within(name, kind, module) for name in self.exclude
        )

    def unimported(self) -> Iterator[str]:
        """Yield the package's modules that declare actors, and that this process has not imported.

        A sender may have imported one, and then no worker would run its jobs. This only reads the source,
        because importing every module of a package is not safe.
        """
        for folder in getattr(sys.modules.get(self.name), "__path__", ()):
            for module, path in _modules_in(Path(folder), self.name):
                wanted = module not in sys.modules and self.covers("", module)
                if wanted and _DECLARES_AN_ACTOR.search(b"\n" + path.read_bytes()):
                    yield module


def _modules_in(folder: Path, package: str) -> Iterator[tuple[str, Path]]:
    """Yield the modules in a folder and below. Skip tests, and folders with no Python, such as locales."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    if not any(path.suffix == ".py" for path in paths):
        return
    for path in paths:
        if path.stem.isidentifier() and not _TESTS.fullmatch(path.stem):
            module = f"{package}.{path.stem}".removesuffix(".__init__")
            if path.suffix == ".py":
                yield module, path
            elif not path.suffix:
                yield from _modules_in(path, module)


def _is_within(package: str, kind: str, module: str) -> bool:
    return f"{module}.".startswith(f"{package}.") or kind.startswith(f"{package}.")
