"""Logging that cannot fail its caller, and the job's fields on the records that a job logs."""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dramatiq.middleware import Interrupt

from .errors import TelemetryError, summary
from .fibers import current_fiber, off_loop
from .redaction import redacted_error


class SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger whose calls return even if the app's filters, handlers or formatters raise.

    An error that it logs while a job runs has that job's secrets masked.
    """

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1  # The record names our caller, not this line.
        try:
            if raised := kwargs.get("exc_info"):
                kwargs["exc_info"] = _redacted(raised)
            if current_fiber() is None:
                self.logger.log(level, msg, *args, **kwargs)
            elif self.logger.isEnabledFor(level):  # A handler may block, or a job may have leaked its lock.
                off_loop(self.logger.log, level, msg, *args, **kwargs)
        except Interrupt:
            raise  # It is meant for the job that is logging, and is no failure of logging's.
        except BaseException as error:
            with suppress(BaseException):
                line = str(msg) % args if args else msg
                sys.stderr.write(f"Logging failed with {summary(error)}. The line was: {line}\n")


def _redacted(raised: Any) -> Any:
    """Logging takes an error, a tuple with one, or True for the one that is being handled."""
    if isinstance(raised, BaseException):
        raised = (type(raised), raised, raised.__traceback__)
    _, error, frames = raised if isinstance(raised, tuple) else sys.exc_info()
    if error is None:
        return None
    shown = redacted_error(error)
    return type(shown), shown, frames


def safe_logger(name: str) -> SafeLogger:
    """Like `logging.getLogger`, for code that must go on whatever the app's logging does."""
    return SafeLogger(logging.getLogger(name))


Labels = Callable[[], Mapping[str, object]]


def label_records(labels: Labels) -> None:
    """Add `labels()` to every log record, except those that the record has already.

    This wraps `Logger.makeRecord`. A record factory, which is logging's own way, will not do: logging
    raises if a caller's `extra={"job_id": ...}` names a field that a factory has set.
    """
    make_record = logging.Logger.makeRecord

    @functools.wraps(make_record)
    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        for name, value in labels().items():
            vars(record).setdefault(name, value)
        return record

    logging.Logger.makeRecord = make_labelled_record  # type: ignore[method-assign]


def check_records_can_be_labelled() -> None:
    probe = _Probe("mainline_middleware.probe")
    probe.critical("Does logging still make its records with makeRecord?")
    if not probe.reached:
        raise TelemetryError(
            "Log records cannot be given their job's fields: this Python does not make them with "
            "Logger.makeRecord. Upgrade mainline-jobs, or use an earlier Python."
        )


class _Probe(logging.Logger):
    """A logger outside the app's tree, which writes nothing."""

    reached = False

    def isEnabledFor(self, level: int) -> bool:
        return True

    def makeRecord(self, *args: Any, **kwargs: Any) -> Any:
        self.reached = True

    def handle(self, record: logging.LogRecord) -> None:
        pass
