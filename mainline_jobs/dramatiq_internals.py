"""Code that depends on undocumented parts of Dramatiq. Importing it checks that those have not changed."""

from typing import Any

import dramatiq
from dramatiq.brokers.stub import StubBroker

from mainline_jobs.errors import ConfigurationError, OptionError
from mainline_jobs.options import no_actor_option


class Proxy(dramatiq.MessageProxy):
    """A MessageProxy that gets its message after it is created, and copies the message's fields.

    Every hook reads those fields, and reading them through `MessageProxy.__getattr__` would cost a third of
    an empty job's time.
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
    """A broker's set of actor options, which suggests a fix for an unknown one.

    `@dramatiq.actor` subtracts this set from the options that it was given, and blames any that are left on a
    missing middleware. That subtraction is our only chance to raise a better error.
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
