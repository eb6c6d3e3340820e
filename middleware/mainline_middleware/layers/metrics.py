"""The layer that records each attempt's wait, duration and status, however the attempt ends."""

from time import perf_counter

from dramatiq.middleware import SkipMessage

from ..job import Job, Proceed
from ..telemetry.series import JobSeries


def metrics(proceed: Proceed, all_series: JobSeries) -> Proceed:
    def measure(job: Job) -> object:
        series = all_series[job.queue, job.kind]
        status = series.error  # Stays so unless the job returns: SystemExit is an error too.
        started = perf_counter()
        series.wait.record(started - job.ready if started > job.ready else 0.0)
        series.active += 1
        try:
            result = proceed(job)
            status = series.ok
            return result
        except SkipMessage:
            # Cancelling and snoozing both end a job with SkipMessage. If a middleware skipped the job
            # instead, that is an error only if it also failed the message.
            if job.ending == "cancelled":
                status = series.cancelled
            elif job.ending is not None:
                status = series.snoozed
            elif not job.message.failed:
                status = series.ok
            raise
        finally:
            series.active -= 1
            # The three counters are for first, second, and all later attempts.
            status.attempts[job.attempt - 1 if job.attempt < 3 else 2] += 1
            status.record(perf_counter() - started)

    return measure
