"""Logging that cannot fail its caller, and the patch that labels and masks the records of a running job."""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dramatiq.middleware import Interrupt

from .errors import TelemetryError, summary
from .fibers import current_fiber, off_loop
from .redaction import redacted_error, running


class SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger whose calls return even if the app's filters, handlers or formatters raise.

    An error that it logs while a job runs has that job's secrets masked, even if the app's logger class
    bypasses `patch_records`.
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


class _MaskedExcInfo(tuple[Any, ...]):
    """An `exc_info` that has been masked already. Masking is slow, so it is not done twice."""


def _redacted(raised: Any) -> Any:
    """Mask an `exc_info`, which may be an error, a tuple with one, or True for the one being handled."""
    if isinstance(raised, BaseException):
        raised = (type(raised), raised, raised.__traceback__)
    _, error, frames = raised if isinstance(raised, tuple) else sys.exc_info()
    if error is None:
        return None
    shown = redacted_error(error)
    return _MaskedExcInfo((type(shown), shown, frames))


def safe_logger(name: str) -> SafeLogger:
    """Return a logger whose calls never raise, for middleware that must go on whatever logging does.

    If one of the app's filters or handlers raises, the line goes to stderr instead.

    Args:
        name: The logger's name, as for `logging.getLogger`.
    """
    return SafeLogger(logging.getLogger(name))


Labels = Callable[[], Mapping[str, object]]


def patch_records(labels: Labels) -> None:
    """Add `labels()` to every log record, and mask the errors in those that are made during a job.

    A field that the record already has is kept. This wraps `Logger.makeRecord`, because logging's own record
    factory will not do: logging raises if a caller's `extra={"job_id": ...}` names a field that a factory has
    set.
    """
    make_record = logging.Logger.makeRecord

    @functools.wraps(make_record)
    def make_job_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        for name, value in labels().items():
            vars(record).setdefault(name, value)
        if running.get() is not None:
            _mask_errors(record)
        return record

    logging.Logger.makeRecord = make_job_record  # type: ignore[method-assign]


def _mask_errors(record: logging.LogRecord) -> None:
    """Mask each error that is the record's `exc_info`, its message or one of its arguments.

    Other text is left alone. Masking hides even four characters of a secret, which would garble the app's own
    lines, and every job that logs would pay for it.
    """
    raised = record.exc_info
    if isinstance(raised, tuple) and len(raised) == 3 and not isinstance(raised, _MaskedExcInfo):
        _, error, frames = raised
        if (shown := _masked(error)) is not error:
            record.exc_info = (type(shown), shown, frames)
    record.msg = _masked(record.msg)
    if isinstance(record.args, tuple):
        record.args = tuple(map(_masked, record.args))
    elif type(record.args) is dict:  # The dict is the caller's own, so it is copied.
        record.args = {name: _masked(value) for name, value in record.args.copy().items()}


_is_masking = ContextVar("mainline_is_masking", default=False)


def _masked(value: Any) -> Any:
    # `isinstance` would evaluate a lazy object, such as Django's `request.user`.
    if not issubclass(type(value), BaseException) or _is_masking.get():
        return value
    token = _is_masking.set(True)  # Masking runs the app's decoder and `__str__`, which may log errors too.
    try:
        return redacted_error(value)
    except Exception:  # The app's call of its logger must not fail.
        return Exception(f"{type(value).__name__}, which cannot be printed")
    finally:
        _is_masking.reset(token)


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
