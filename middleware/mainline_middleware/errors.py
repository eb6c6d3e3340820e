"""The exceptions that the chain raises or acts on."""

from datetime import timedelta
from types import TracebackType

from dramatiq.middleware import Interrupt, SkipMessage

from .redaction import redacted

_LONGEST_SNOOZE = timedelta(days=36_500)
_SUMMARY_LENGTH = 300


class TelemetryError(Exception):
    """Metrics or tracing could not be set up. The text names the setting to change."""


class Panic(Exception):
    """The error of a job that raised `SystemExit` or another `BaseException`, which is its `__cause__`.

    It is an ordinary failure, so the retry options apply. It also replaces an error that cannot be printed or
    inspected at all.
    """


class Cancelled(Interrupt):
    """Raised inside a running job when it is cancelled.

    It is a `BaseException`, so `except Exception` lets it through. The job is not retried, whatever its
    clean-up raises. A job with steps may catch it to compensate.
    """


class Snooze(SkipMessage):
    """Raise it in a job or a layer to run the job again later, without using an attempt.

    Args:
        delay: How long to wait, from zero to 100 years.

    Raises:
        TypeError: `delay` is not a `timedelta`.
        ValueError: `delay` is out of range.
    """

    def __init__(self, delay: timedelta) -> None:
        self.delay = _checked("Snooze", delay)
        super().__init__(delay)


class Suspend(BaseException):
    """A snooze that `except Exception` cannot swallow, for use in code that jobs call.

    It may be subclassed. If several tasks of a `TaskGroup` raise it, the shortest delay counts.

    Args:
        delay: How long to wait, from zero to 100 years.

    Raises:
        TypeError: `delay` is not a `timedelta`.
        ValueError: `delay` is out of range.
    """

    def __init__(self, delay: timedelta) -> None:
        self.delay = _checked("Suspend", delay)
        super().__init__(delay)


def _checked(name: str, delay: timedelta) -> timedelta:
    if not isinstance(delay, timedelta):
        raise TypeError(f"{name} takes a timedelta, not {delay!r}. Try {name}(timedelta(seconds=30)).")
    if not timedelta(0) <= delay <= _LONGEST_SNOOZE:
        raise ValueError(f"{name} takes a delay from zero to 100 years, not {delay!r}.")
    return delay


def summary(error: BaseException) -> str:
    """An error's type and text as one short line that is safe to print, without the job's secrets."""
    try:
        text = str(error)
    except BaseException:
        text = "(its __str__ failed)"
    is_long = len(text) > 2 * _SUMMARY_LENGTH
    text = redacted(text[: 2 * _SUMMARY_LENGTH] + "..." * is_long)
    if len(text) > _SUMMARY_LENGTH:
        text = text[:_SUMMARY_LENGTH] + "..."
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def job_traceback(frames: TracebackType | None) -> TracebackType | None:
    """Drop a traceback's leading worker and chain frames. They are always the same, and slow to print."""
    machinery = ("mainline_jobs.", "mainline_middleware.", "dramatiq.")
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(machinery):
        frames = frames.tb_next
    return frames
