"""The only code that leans on what Dramatiq does not document. Importing it checks that it still holds."""

from typing import Any

import dramatiq
from dramatiq.brokers.stub import StubBroker

from mainline_jobs.errors import ConfigurationError, OptionError
from mainline_jobs.options import no_actor_option


class Proxy(dramatiq.MessageProxy):
    """A proxy that is given its message later, and copies that message's fields.

    Every hook reads them, and reading through `MessageProxy.__getattr__` costs a third of an empty job.
    """

    failed = False
    _exception: BaseException | None = None
    _wrapped: Any = None

    def wrap(self, message: dramatiq.Message[Any]) -> None:
        self._wrapped = message
        vars(self).update(vars(message))

    # Dramatiq's proxy keeps its message under this name, and some middleware replaces it.
    _message: Any = property(lambda self: self._wrapped, wrap)

    def clear_exception(self) -> None:
        self._exception = None


class ActorOptions(set[str]):
    """A broker's actor options. `@dramatiq.actor` subtracts them from those that it was given, and would
    blame any that are left on a missing middleware. That subtraction is the only place to suggest a fix.
    """

    def __rsub__(self, given: Any) -> Any:
        for name in sorted(name for name in given if name not in self):
            raise OptionError(no_actor_option(name, self))
        return set()


def _check() -> None:
    message: dramatiq.Message[Any] = dramatiq.Message("queue", "kind", (), {}, {})
    broker = StubBroker(middleware=[])  # type: ignore[no-untyped-call, unused-ignore]
    broker.actor_options = ActorOptions()
    try:
        dramatiq.actor(print, broker=broker, misspelt=True)
    except ValueError as error:
        if (
            isinstance(error, OptionError)
            and vars(dramatiq.MessageProxy(message)).keys() == {"failed", "_message", "_exception"}
            and vars(message) == message.asdict()
        ):
            return
    raise ConfigurationError(
        f"Dramatiq {dramatiq.__version__} is not built as this release of Mainline Jobs expects. "
        "Upgrade mainline-jobs, or install an earlier Dramatiq."
    )


_check()
