"""Endings that are not failures. They leave as a skip, which Retries and `on_failure` do not see."""

from datetime import timedelta
from math import ceil

from dramatiq import Broker
from dramatiq.middleware import Shutdown, SkipMessage

from ..errors import Cancelled, Snooze
from ..job import Job, Proceed


def endings(proceed: Proceed) -> Proceed:
    def end(job: Job) -> object:
        try:
            return proceed(job)
        except BaseException as error:
            # Whatever its clean-up raised, a cancelled job must not be retried.
            if job.cancelled or isinstance(error, Cancelled):
                job.ending = "cancelled"
            elif isinstance(error, Shutdown):
                job.ending = "interrupted"
            elif isinstance(error, Snooze):
                job.ending = "snoozed"
                job.snooze = error.delay
            else:
                raise
            # Until `conclude`: Results stores None as the result of a skipped message that has not failed.
            job.message.failed = True
            raise SkipMessage(job.ending) from error

    return end


def conclude(broker: Broker, job: Job) -> None:
    """Act on a job's ending, after the other middleware has seen the skip."""
    message = job.message
    if job.ending == "cancelled":
        message.fail()
    elif job.ending is not None:
        message.failed = False
        delay = None if job.snooze is None else ceil(job.snooze / timedelta(milliseconds=1))
        try:
            broker.enqueue(message, delay=delay)
        except Exception:
            message.fail()  # Dramatiq drops a hook's error and acknowledges: dead is better than lost.
            raise
