"""The layer for endings that are not failures: a snooze, a cancel and a shutdown.

It turns each into Dramatiq's SkipMessage, so that neither Retries nor `on_failure` acts on it.
"""

from datetime import timedelta
from math import ceil

from dramatiq import Broker
from dramatiq.middleware import Shutdown, SkipMessage

from ..errors import Cancelled, Snooze, Suspend
from ..job import Job, Proceed
from ..safe_exceptions import tame


def endings(proceed: Proceed) -> Proceed:
    def end(job: Job) -> object:
        try:
            try:
                result = proceed(job)
            except BaseException as raised:
                if job.review is not None:
                    job.review(tame(raised))
                raise
            if job.review is not None:
                job.review(None)
            return result
        except BaseException as raised:
            error = _ungrouped(tame(raised))
            # Whatever its clean-up raised, a cancelled job must not be retried.
            if job.cancelled or isinstance(error, Cancelled):
                job.ending = "cancelled"
            elif isinstance(error, Shutdown):
                job.ending = "interrupted"
            elif isinstance(error, Snooze | Suspend):
                job.snooze, job.ending = error.delay, "snoozed"
            elif error is raised:
                raise
            else:
                raise error from error.__cause__
            # Dramatiq's Results would store None as the result of a skipped message that has not failed.
            # `apply_ending` clears this flag again.
            job.message.failed = True
            raise SkipMessage(job.ending) from error

    return end


def _ungrouped(error: BaseException) -> BaseException:
    """Unwrap a TaskGroup's error that holds a Suspend: to its failures if any, or to the shortest Suspend."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    suspensions, failures = error.split(Suspend)
    if suspensions is None:
        return error
    return failures or min(_leaves(suspensions), key=lambda suspension: suspension.delay)


def _leaves(error: Suspend | BaseExceptionGroup[Suspend]) -> list[Suspend]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def apply_ending(broker: Broker, job: Job) -> None:
    """After middleware has seen the skip, reject a cancelled job, or send any other one again."""
    message = job.message
    if job.ending == "cancelled":
        message.fail()
    elif job.ending is not None:
        message.failed = False
        delay = None if job.snooze is None else ceil(job.snooze / timedelta(milliseconds=1))
        try:
            broker.enqueue(message, delay=delay)
        except Exception:
            # Dramatiq would swallow this error and acknowledge the message. Rejecting it keeps the job from
            # being lost.
            message.fail()
            raise
