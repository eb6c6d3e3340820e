"""The layer that turns SystemExit and the like into a Panic, so that a job cannot end its thread."""

from dramatiq.middleware import Interrupt

from ..errors import Panic, summary
from ..job import Job, Proceed


def recovery(proceed: Proceed) -> Proceed:
    def recover(job: Job) -> object:
        try:
            return proceed(job)
        except (Exception, Interrupt):  # `throws` and `retry_when` must see TimeLimitExceeded itself.
            raise
        except BaseException as error:
            raise Panic(summary(error)) from error

    return recover
