import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from dramatiq.middleware import TimeLimitExceeded

from mainline_middleware import Panic
from tests.middleware.support import spin, total

pytestmark = pytest.mark.dramatiq


def test_jobs_that_raise_exit_or_overrun_are_errors_and_leave_none_active(app):
    app.actor(lambda: 1 / 0, actor_name="divide").send()
    app.actor(sys.exit).send(3)
    app.actor(spin, time_limit=10).send()
    app.settle(3)
    assert [app.count(kind=kind, status="error") for kind in ("divide", "exit", "spin")] == [1, 1, 1]
    assert total("river_job_duration_seconds_count", queue=app.queue, status="error") == 3
    assert app.active() == 0
    errors = {type(error): error for error in app.outcomes.errors}
    assert errors.keys() == {ZeroDivisionError, Panic, TimeLimitExceeded}
    assert errors[Panic].__cause__.code == 3


def test_five_attempts_fall_into_three_buckets(app):
    app.actor(lambda: 1 / 0, actor_name="work", max_retries=4, min_backoff=1, max_backoff=1).send()
    app.settle(5)
    assert [app.count(attempt=attempt) for attempt in ("1", "2", ">=3")] == [1, 1, 3]


def test_counts_are_exact_under_racing_threads(app):
    work = app.actor(lambda: None, actor_name="work")

    def run(_):
        for _ in range(2500):
            app.run(app.job(work))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert (app.count(), app.active()) == (20_000, 0)
    assert total("river_job_duration_seconds_count", queue=app.queue) == 20_000
    assert total("river_job_wait_seconds_count", queue=app.queue) == 20_000
