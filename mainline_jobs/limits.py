"""Named limits and actors' rate limits, which both reach the database as a list of rules."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from mainline_jobs.errors import OptionError, nearest

Rate = tuple[int, timedelta]
MAX_NAME = 200
_LONGEST_PERIOD = timedelta(days=36_500)


class Rule(NamedTuple):
    """One rate or concurrency, with its fields in the order that `rules_of` in limit_rules.sql reads."""

    per_tenant: bool
    most: int  # The total cost that may start in `seconds`. If `seconds` is 0, the jobs that may run at once.
    seconds: float
    limit: str = ""  # The named limit that it is part of.


@dataclass(frozen=True)
class NamedLimit:
    name: str
    rate: Rate | None = None
    concurrency: int | None = None
    place: str = field(default="", compare=False)

    @property
    def rules(self) -> list[Rule]:
        at_once = [Rule(False, self.concurrency, 0.0, self.name)] if self.concurrency else []
        return rate_rules(self.rate, limit=self.name) + at_once


def rate_rules(rate: Rate | None, *, per_tenant: bool = False, limit: str = "") -> list[Rule]:
    return [Rule(per_tenant, rate[0], rate[1].total_seconds(), limit)] if rate else []


def check_rate(option: str, value: object) -> Rate | None:
    match value:
        case None:
            return None
        case (int(count), timedelta() as period) if 1 <= count < 2**31:
            if timedelta(0) < period <= _LONGEST_PERIOD:
                return int(count), period
    raise OptionError(
        f"{option} is a count and a period, such as (100, timedelta(minutes=1)), not {value!r}."
    )


def check_limit_name(name: object) -> str:
    if isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable():
        return name
    hint = ""
    if isinstance(name, tuple | list | set):
        hint = " An actor has one named limit, and may have a rate_limit of its own beside it."
    raise OptionError(
        f"a limit's name, as given to registry.add_limit, is 1 to {MAX_NAME} printable characters, "
        f"not {name!r:.80}.{hint}"
    )


def make_limit(name: object, rate: object, concurrency: object, place: str) -> NamedLimit:
    if rate is None and concurrency is None:
        raise OptionError("it limits nothing. Give a rate, a concurrency or both.")
    if concurrency is not None and not (type(concurrency) is int and 1 <= concurrency < 2**31):
        raise OptionError(f"concurrency is a whole number of at least 1, not {concurrency!r}.")
    return NamedLimit(check_limit_name(name), check_rate("rate", rate), concurrency, place)


def undeclared(kind: str, name: str, declared: Iterable[str]) -> str:
    fix = nearest(name, declared) or f" Declare it with registry.add_limit({name!r}, rate=...)."
    return f"actor {kind!r} has limit={name!r}, which is not declared.{fix}"


def check_cost(kind: str, rules: Iterable[Rule], cost: int, *, has_tenant: bool) -> None:
    """Refuse a cost if the kind has no rate to count it against, or if it exceeds a whole rate."""
    rates = [rule for rule in rules if rule.seconds]
    if not rates:
        raise OptionError(
            f"{kind!r} has no rate, so a cost would have no effect. Give the actor a limit that has a rate, "
            "or a rate_limit. A concurrency counts each job as one."
        )
    for rule in rates:
        if cost > rule.most and (has_tenant or not rule.per_tenant):
            own = "its tenant_rate_limit" if rule.per_tenant else "its rate_limit"
            raise OptionError(
                f"a job of {kind!r} with a cost of {cost:,} could never start, since "
                f"{f'the limit {rule.limit!r}' if rule.limit else own} allows {rule.most:,} "
                f"in {rule.seconds:g} s. Send the work in smaller jobs, or raise the limit."
            )
