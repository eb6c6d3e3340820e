"""Every error that Mainline Jobs raises on purpose. Commands print these without a traceback."""

import difflib
from collections.abc import Iterable

import dramatiq


class MainlineError(Exception):
    """The base of our errors. The text names the cause and the fix."""


class RoutingError(MainlineError):
    """The registry refused a kind, a queue or a budget."""


class ConfigurationError(MainlineError):
    """A setting is missing or unusable: the database URL, the app's module, a thread count."""


class OptionError(MainlineError, ValueError):
    """An actor or send option is misspelt or has an unusable value."""


class MessageError(MainlineError, ValueError, TypeError):
    """Arguments or a result cannot be stored, or do not fit the actor."""


class Misfits(MessageError):
    """Some of a batch's items do not fit the actor's annotation. The executor sets them aside."""

    def __init__(self, text: str, positions: set[int]) -> None:
        super().__init__(text)
        self.positions = positions


class StepError(MainlineError):
    """A step is used where it cannot work, or cannot be replayed exactly. Its job is dead at once."""


class StoredValueError(StepError, MessageError):
    """A step's value cannot be stored, or no longer fits its annotation."""


# Operators see it, and search for it, as any other refusal of a step.
StoredValueError.__name__ = StepError.__name__


class NoSuchJob(MainlineError, LookupError):
    """No job has this id."""

    @classmethod
    def of(cls, id: str) -> "NoSuchJob":
        return cls(f"there is no job {id}. It was never sent, was discarded, or finished long ago.")


class JobFinished(MainlineError):
    """The job is done, dead or cancelled, so it takes no signal."""


class ErasureIncomplete(MainlineError):
    """Some of a tenant's rows could not be removed yet. It stays paused until it is erased again."""


class DatabaseError(MainlineError):
    """The database refused, and would refuse again."""

    code = ""  # The SQLSTATE, where there is one.


class SchemaError(DatabaseError):
    """The schema is missing, or is not the version that this release works with."""


class DatabaseUnavailable(MainlineError, dramatiq.ConnectionFailed):
    """The database could not be reached or did not answer. A later try may succeed."""

    code = ""  # The SQLSTATE, where there is one.


class DatabaseSilent(DatabaseUnavailable):
    """The connection stayed open, and no answer came in time."""


class OutcomeUnknown(DatabaseUnavailable):
    """The database was lost during an operator's change, so some or all of that may have been made."""


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the closest known name, with a leading space, or nothing."""
    matches = difflib.get_close_matches(str(name), list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""
