"""The layer that records each attempt's wait, duration and status, however the attempt ends."""

from time import perf_counter

from dramatiq.middleware import SkipMessage

from ..job import Job, Proceed
from ..telemetry.series import JobSeries


def metrics(proceed: Proceed, all_series: JobSeries) -> Proceed:
    def measure(job: Job) -> object:
        series = all_series[job.queue, job.kind]
        status = series.error  # Stays so unless the job returns: a panic is an error too.
        started = perf_counter()
        series.wait.record(started - job.ready if started > job.ready else 0.0)
        series.active += 1
        try:
            result = proceed(job)
            status = series.ok
            return result
        except SkipMessage:
            if job.ending == "cancelled":
                status = series.cancelled
            elif job.ending is not None:
                status = series.snoozed
            elif not job.message.failed:
                status = series.ok
            raise
        finally:
            series.active -= 1
            status.attempts[job.attempt - 1 if job.attempt < 3 else 2] += 1
            status.record(perf_counter() - started)

    return measure
