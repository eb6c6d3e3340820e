"""Finding a kind by any name that it has had."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.kinds import Kind, result_from

# Reads from the database the list of names of each kind that has been renamed.
ReadNames = Callable[[], Iterable[Sequence[str]]]


class Kinds(dict[str, Kind]):
    """A process's kinds, by their present names and those in `formerly`. Workers claim under all of these.

    The database also remembers names that `formerly` no longer lists, and the names of a deploy that was
    rolled back. A callback, a schedule's message or a done job may still hold one, so `learn` maps those to
    this process's kinds too.
    """

    def __init__(self, read_names: ReadNames) -> None:
        self._read_names = read_names
        self._remembered: dict[str, str] = {}

    def learn(self, renamed: Iterable[Sequence[str]]) -> None:
        self._remembered = {
            name: self[known].name for names in renamed for known in names if known in self for name in names
        }

    def name_here(self, name: str) -> str:
        """Return this process's name for a kind, or `name` itself if the kind is unknown here."""
        return kind.name if (kind := self.get(name)) else self._remembered.get(name, name)

    def look_up(self, name: str) -> str:
        """Like `name_here`, but ask the database about a name that this process does not know."""
        if self.name_here(name) not in self:
            self.learn(self._read_names())
        return self.name_here(name)

    def all_names(self, name: str) -> set[str]:
        own = self.name_here(name)
        return {name, *(other for other in (*self, *self._remembered) if self.name_here(other) == own)}

    def secret_rules(self) -> dict[str, list[str]]:
        """Each kind's secret rules under all of its names, because a message keeps its original name."""
        return {name: self[self.name_here(name)].secret for name in (*self, *self._remembered)}

    def result(self, name: str, text: str) -> Any:
        return result_from(self, self.look_up(name) if encoding.is_typed(text) else name, text)


class Actors(dict[str, dramatiq.Actor[Any, Any]]):
    """A broker's actors. Dramatiq looks a callback up here, by the name that was stored with its job."""

    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds

    def __missing__(self, name: str) -> dramatiq.Actor[Any, Any]:
        return self._kinds[self._kinds.name_here(name)].actor
