"""One step's own retries and time limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dramatiq.common import compute_backoff
from dramatiq.errors import Retry
from dramatiq.middleware.retries import DEFAULT_MAX_BACKOFF, DEFAULT_MIN_BACKOFF

from mainline_jobs.errors import OptionError, nearest
from mainline_jobs.kinds import check_retry_rules
from mainline_jobs.model import ATTEMPTS
from mainline_jobs.options import milliseconds, shared_options

_RETRY_OPTIONS = ("max_retries", "min_backoff", "max_backoff", "retry_when", "throws")


@dataclass(frozen=True)
class Policy:
    """The options mean what an actor's do. Times are in milliseconds."""

    retries: bool = False  # Whether any option is about retries. If none is, a failure is the job's to retry.
    max_retries: float | None = ATTEMPTS - 1
    min_backoff: float = DEFAULT_MIN_BACKOFF
    max_backoff: float = DEFAULT_MAX_BACKOFF
    retry_when: Callable[[int, BaseException], object] | None = None
    throws: type[BaseException] | tuple[type[BaseException], ...] = ()
    time_limit: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Policy":
        known = (*_RETRY_OPTIONS, "time_limit")
        for name in options:
            if name not in known:
                fix = nearest(name, known) or f" It takes {', '.join(known)}."
                raise OptionError(f"step.with_options has no option {name!r}.{fix}")
        check_retry_rules(options)
        given = {
            name: value
            for name, value in shared_options(options).items()
            if value is not None or name == "max_retries"
        }
        if given.get("time_limit") == 0:
            raise OptionError("time_limit is more than zero. Leave it out for none.")
        if "retry_when" in given:
            given.setdefault("max_retries", None)
        return cls(any(name in given for name in _RETRY_OPTIONS), **given)

    def backoff(self, retries: int, error: BaseException) -> float | None:
        """The seconds until the next try, given the retries used so far, or None if there is to be none."""
        if (
            not self.retries
            or not isinstance(error, Exception)
            or isinstance(error, self.throws)
            or (self.max_retries is not None and retries >= self.max_retries)
            or (self.retry_when is not None and not self.retry_when(retries, error))
        ):
            return None
        if isinstance(error, Retry) and error.delay is not None:
            return milliseconds("delay", error.delay) / 1000
        longest = min(self.max_backoff, DEFAULT_MAX_BACKOFF)
        return float(compute_backoff(retries, factor=self.min_backoff, max_backoff=longest)[1]) / 1000  # type: ignore[arg-type, unused-ignore]
