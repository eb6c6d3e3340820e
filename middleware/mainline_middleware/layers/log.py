"""The layer that logs one line for each attempt, and the fields that are added to a job's log records."""

import logging
from collections.abc import Mapping
from typing import Any

from dramatiq import Actor, RateLimitExceeded, Retry
from dramatiq.middleware import SkipMessage

from ..errors import job_traceback, summary
from ..job import Job, Proceed, current
from ..logs import check_records_can_be_labelled, safe_logger

logger = safe_logger("mainline_middleware.jobs")


def log(proceed: Proceed, actors: Mapping[str, Actor[Any, Any]]) -> Proceed:
    check_records_can_be_labelled()

    def report(job: Job) -> object:
        try:
            result = proceed(job)
        except SkipMessage:
            level = logging.DEBUG if job.ending == "snoozed" or job._quiet else logging.INFO
            what = "handed back" if job.ending == "interrupted" else job.ending or "skipped"
            logger.log(level, "Job %s: %s", what, _identify(job))
            raise
        except BaseException as error:
            if isinstance(error, Retry | RateLimitExceeded):
                if logger.logger.isEnabledFor(logging.DEBUG):  # A summary must be masked, which takes time.
                    logger.debug("Job asked for a retry: %s error=%s", _identify(job), summary(error))
            elif _expected(error, job._options.get("throws") or actors[job.kind].options.get("throws")):
                logger.info("Job failed as expected: %s error=%s", _identify(job), summary(error))
            else:
                raised = (type(error), error, job_traceback(error.__traceback__))
                logger.error("Job failed: %s error=%s", _identify(job), summary(error), exc_info=raised)
            raise
        if logger.logger.isEnabledFor(logging.DEBUG):
            logger.debug("Job done: %s", _identify(job))
        return result

    return report


def _expected(error: BaseException, throws: Any) -> bool:
    """Whether the `throws` option lists the error."""
    # A malformed option must not replace the job's own error.
    classes = throws if isinstance(throws, tuple) else (throws,)
    return any(isinstance(cls, type) and isinstance(error, cls) for cls in classes)


def _trace_id(job: Job) -> str | None:
    return None if job._span is None else f"{job._span.get_span_context().trace_id:032x}"


def _identify(job: Job) -> str:
    fields = f"id={job.id} kind={job.kind} queue={job.queue} attempt={job.attempt}"
    return fields if job._span is None else f"{fields} trace_id={_trace_id(job)}"


def job_fields() -> dict[str, object]:
    if (job := current.get()) is None:
        return {}
    return {
        "job_id": job.id,
        "job_kind": job.kind,
        "job_queue": job.queue,
        "job_attempt": job.attempt,
        "trace_id": _trace_id(job),
    }
