"""What the broker knows about a declared actor, checked once at import."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import dramatiq

from mainline_jobs import encoding, limits
from mainline_jobs.batch import batch_of
from mainline_jobs.errors import MessageError, OptionError, RoutingError, nearest
from mainline_jobs.model import TYPED
from mainline_jobs.options import SEND_ONLY, check_priority, shared_options
from mainline_jobs.schedules import schedule_of
from mainline_jobs.secret import rules_for
from mainline_middleware.coroutines import coroutine_function
from mainline_middleware.fibers import off_loop

if TYPE_CHECKING:
    from mainline_jobs.typed.function import Types

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Kind:
    def __init__(
        self, actor: dramatiq.Actor[Any, Any], named_limits: Mapping[str, limits.NamedLimit]
    ) -> None:
        # This is a live view, because another module may declare the actor's limit later.
        self._named_limits = named_limits
        self.actor = actor
        self.name = actor.actor_name
        try:
            actor.options.update(shared_options(actor.options))
            self.priority = check_priority(actor.priority)
            self.rate_limit = limits.check_rate("rate_limit", actor.options.get("rate_limit"))
            self.tenant_rate_limit = limits.check_rate(
                "tenant_rate_limit", actor.options.get("tenant_rate_limit")
            )
            name = actor.options.get("limit")
            self.limit_name = None if name is None else limits.check_limit_name(name)
            check_retry_rules(actor.options)
            self.secret = _secret_rules(actor)
            self._signature = _signature(actor)
            self.batch = batch_of(actor.options, self._signature)
        except OptionError as error:
            raise OptionError(f"actor {self.name!r}: {error}") from None
        self._own_rules = limits.rate_rules(self.rate_limit)
        self._own_rules += limits.rate_rules(self.tenant_rate_limit, per_tenant=True)
        self.schedule = schedule_of(f"actor {self.name!r}", actor.options)
        parameters = self._signature.parameters.values() if self._signature else ()
        self.positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        self._valid_shapes: set[object] = set()  # The counts and keywords of arguments that have passed.
        if self.schedule:
            try:
                self.check_arguments((), {})
            except MessageError:
                raise OptionError(
                    f"actor {self.name!r} is scheduled, so it must run without arguments. "
                    "Give them defaults; the tick is current_job().scheduled_at."
                ) from None

    @property
    def limit(self) -> limits.NamedLimit | None:
        return self._named_limits.get(self.limit_name) if self.limit_name else None

    @property
    def rates(self) -> list[limits.Rule]:
        """The rules of its own rate limits and of its named limit."""
        return self._own_rules + limit.rules if (limit := self.limit) else self._own_rules

    def check_cost(self, cost: int, tenant: bool = True) -> None:
        if self.limit_name and self.limit is None:
            raise RoutingError(limits.undeclared(self.name, self.limit_name, self._named_limits))
        limits.check_cost(self.name, self.rates, cost, has_tenant=tenant)

    def check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape in self._valid_shapes or self._signature is None:
            return
        # This comes first, or a misspelt name would be reported as a missing one.
        self.check_names(args, kwargs)
        self._bind(self._signature.bind, args, kwargs)
        if len(self._valid_shapes) < 100:
            self._valid_shapes.add(shape)

    def check_names(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Refuse arguments that the actor does not take. Some may be missing."""
        if self._signature is not None:
            self._bind(self._signature.bind_partial, args, kwargs)

    @cached_property
    def types(self) -> "Types":
        """The typed codecs. They load at first use, so an app that sends plain data never imports them."""
        from mainline_jobs.typed.function import Types

        fn: Callable[..., object] = self.actor.fn
        generic = inspect.unwrap(fn)
        if isinstance(generic, dramatiq.GenericActor):
            fn = generic.perform
        return Types(self.name, fn, self.positional)

    def restore(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A stored message's arguments as they were sent. Raises MessageError if one no longer fits."""
        places = options.get(TYPED, ())
        if self.batch and len(args) == 1 and type(args[0]) is list:
            return (off_loop(lambda: self.types.restore_items(args[0], typed=0 in places)),), kwargs
        if places:
            # The app's validators may block, and so may the first import of pydantic.
            return off_loop(lambda: self.types.restore_arguments(args, kwargs, places))
        return args, kwargs

    def _bind(
        self, bind: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        assert self._signature is not None
        parameters = self._signature.parameters
        try:
            bind(*args, **kwargs)
        except TypeError as error:
            hints = "".join(
                nearest(name, parameters)
                or (f" For the option {name}, use send_with_options." if name in SEND_ONLY else "")
                for name in kwargs
                if name not in parameters
            )
            raise MessageError(
                f"{self.name!r} cannot be sent: {error}. It takes ({', '.join(parameters)}).{hints}"
            ) from None


def check_retry_rules(options: Mapping[str, Any]) -> None:
    """Check these at import. Dramatiq would fail on them only while it handles a job's error."""
    if (retry_when := options.get("retry_when")) is not None and not callable(retry_when):
        raise OptionError(
            f"retry_when is a function of the retries so far and the error, not {retry_when!r}."
        )
    try:
        isinstance(None, options.get("throws") or ())
    except TypeError:
        raise OptionError(
            f"throws is an exception class or a tuple of them, not {options['throws']!r}."
        ) from None


def _secret_rules(actor: dramatiq.Actor[Any, Any]) -> list[str]:
    outer, inner = (_signature(actor, unwrapped=unwrapped) for unwrapped in (False, True))
    rules = rules_for(actor.options.get("secret"), list(inner.parameters.values()) if inner else [])
    # A decorator may move the arguments, and a missing signature hides them. Then any position may hold the
    # secret, so all are masked.
    if rules and (outer is None or inner is None or list(outer.parameters) != list(inner.parameters)):
        return [*rules, "#0+"]
    return rules


def _signature(actor: dramatiq.Actor[Any, Any], *, unwrapped: bool = False) -> inspect.Signature | None:
    if type(actor).__call__ is not dramatiq.Actor.__call__:
        return None  # The subclass decides what reaches the function.
    fn: Callable[..., object] = actor.fn
    if isinstance(fn, dramatiq.GenericActor) and type(fn).__call__ is dramatiq.GenericActor.__call__:
        fn = fn.perform
    fn = coroutine_function(fn) or fn
    try:
        # By default this does not look through the app's decorators, which may supply arguments themselves.
        return inspect.signature(fn, follow_wrapped=unwrapped)
    except (TypeError, ValueError):
        return None


def result_text(kinds: Mapping[str, Kind], name: str, result: object) -> str:
    """Encode what a job of the kind `name` returned, by its annotation if the encoder cannot."""
    try:
        return encoding.encode_result(name, result)
    except MessageError:
        if name not in kinds or not encoding.is_unsupported(result):
            raise
        return off_loop(lambda: kinds[name].types.dump_result(result))


def result_from(kinds: Mapping[str, Kind], name: str, text: str) -> Any:
    if not encoding.is_typed(text):
        return encoding.decode(text)
    if kind := kinds.get(name):
        return kind.types.restore_result(text)
    raise MessageError(
        f"{name!r} is done, but its result cannot be restored without the actor's annotation. "
        "Import the module that declares it."
    )
