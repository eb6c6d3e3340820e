import logging

import dramatiq
import pytest


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.fixture
def fail_with(app, caplog):
    def run(error, **options):
        @app.actor(**options)
        def work(password):
            raise error

        job = app.job(work, "hunter2")
        with caplog.at_level(logging.DEBUG, "mainline_middleware"), pytest.raises(type(error)):
            app.run(job)
        [record] = [record for record in caplog.records if record.name == "mainline_middleware.jobs"]
        return job, record

    return run


def test_a_failed_job_is_one_short_line_without_its_arguments(fail_with):
    job, record = fail_with(error := ValueError("first\nsecond\x1b[2J\udc80" + "x" * 10_000))
    line = record.getMessage()
    assert line.startswith(f"Job failed: id={job.id} kind=work queue={job.queue} attempt=1 error=ValueError")
    assert line.isprintable()
    assert len(line) < 600
    assert "hunter2" not in line
    assert (record.levelno, record.exc_info[1]) == (logging.ERROR, error)


def test_an_error_that_cannot_be_printed_is_still_logged_and_raised(fail_with):
    assert "error=Unprintable" in fail_with(Unprintable())[1].getMessage()


@pytest.mark.parametrize("error", [dramatiq.Retry(), dramatiq.RateLimitExceeded("full"), KeyError()])
def test_expected_errors_are_logged_quietly(fail_with, error):
    _, record = fail_with(error, throws=(KeyError,))
    assert record.levelno <= logging.INFO
    assert record.exc_info is None


def test_a_jobs_own_records_carry_its_fields_and_may_override_them(app, caplog):
    logger = logging.getLogger("shop")

    @app.actor
    def work():
        logger.warning("plain")
        logger.warning("own", extra={"job_id": 7})

    app.run(job := app.job(work))
    logger.warning("outside")
    plain, own, outside = (record for record in caplog.records if record.name == "shop")
    assert (plain.job_id, plain.job_kind, plain.job_queue, plain.job_attempt) == (
        job.id,
        "work",
        app.queue,
        1,
    )
    assert own.job_id == 7
    assert not hasattr(outside, "job_id")
