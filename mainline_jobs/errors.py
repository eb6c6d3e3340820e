"""Every error that Mainline Jobs raises on purpose. Commands print these without a traceback."""

import difflib
from collections.abc import Iterable

import dramatiq


class MainlineError(Exception):
    """The base class of every error here. Its text names the cause and the fix."""


class RoutingError(MainlineError):
    """A kind has no route, a queue is not declared, or a declaration is invalid or made twice.

    The registry raises it at import, the boot check when a worker starts, and a send before it stores
    anything.
    """


class ConfigurationError(MainlineError):
    """The set-up is incomplete or unusable.

    For example, there is no database URL or broker, the app's module cannot be found, or a send cannot join
    the transaction of its `broker.using` block.
    """


class OptionError(MainlineError, ValueError):
    """An option of an actor, a send or another call is misspelt, unusable or in conflict with another."""


class MessageError(MainlineError, ValueError, TypeError):
    """An argument, result or payload cannot be stored, or does not fit the actor. The text names it.

    A typed value is refused if it would not come back equal. Examples are one with no annotation, a subclass
    of the annotated dataclass, a UUID inside `dict[str, Any]` and a `SecretStr`.

    The limits are 16 MiB once encoded, and 200 levels of nesting. A send raises this before it stores
    anything. A job whose result cannot be stored is dead. A job whose stored argument no longer fits its
    annotation is retried, so that a deploy can mend it.
    """


class UnfitItems(MessageError):
    """Some of a batch's items do not fit the actor's annotation. They are moved to a job of their own."""

    def __init__(self, text: str, positions: set[int]) -> None:
        super().__init__(text)
        self.positions = positions


class StepError(MainlineError):
    """A step is used where it cannot work, or cannot be replayed exactly.

    The job is dead at once, with no retry, so that no step's effect is repeated.
    """


class StoredValueError(StepError, MessageError):
    """A step's value cannot be stored, or no longer fits its annotation."""


# Operators see this error, and search for it, under the same name as any other StepError.
StoredValueError.__name__ = StepError.__name__


class NoSuchJob(MainlineError, LookupError):
    """No job has this id or idempotency key. It was never sent, or has been pruned, discarded or erased."""

    @classmethod
    def of(cls, id: str) -> "NoSuchJob":
        return cls(f"there is no job {id}. It was never sent, was discarded, or finished long ago.")


class JobFinished(MainlineError):
    """A signal was not sent, because its job is done or cancelled."""


class ErasureIncomplete(MainlineError):
    """Some of a tenant's rows could not be removed yet. The tenant stays paused until you erase it again."""


class DatabaseError(MainlineError):
    """The database refused a statement, and would refuse it again.

    Attributes:
        code: PostgreSQL's SQLSTATE, or an empty string if there is none.
    """

    code = ""


class SchemaError(DatabaseError):
    """The schema is missing, or has a version that this release cannot use.

    Run `mainline-jobs migrate`, or upgrade the package if the schema is the newer of the two.
    """


class DatabaseUnavailable(MainlineError, dramatiq.ConnectionFailed):
    """The database could not be reached or did not answer, even after retries. A later try may succeed.

    If a send raises this, its job may have been stored. Enqueue the same message again, and not a new one, so
    that there is one job either way.

    Attributes:
        code: PostgreSQL's SQLSTATE, or an empty string if there is none.
    """

    code = ""


class DatabaseSilent(DatabaseUnavailable):
    """The connection stayed open, and no answer came in time."""


class OutcomeUnknown(DatabaseUnavailable):
    """The database was lost during an operator's change, so some or all of that may have been made."""


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean ...?" with the closest known name, or an empty string if none is close."""
    matches = difflib.get_close_matches(str(name), list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""
