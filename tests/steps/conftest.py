from datetime import timedelta

import pytest

from mainline_jobs import StepError
from mainline_jobs.testing.sandbox import open_sandbox


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def finish(jobs):
    """Run a month of jobs, and return the last attempt."""
    return lambda **options: jobs.drain(ahead=timedelta(days=30), raise_errors=False, **options)[-1]


@pytest.fixture
def refused(jobs):
    """Run a month of jobs, of which one must be dead at once of a StepError with this text."""

    def refused(text):
        runs = jobs.drain(ahead=timedelta(days=30), raise_errors=False)
        [run] = [run for run in runs if run.error is not None]
        assert (run.ending, isinstance(run.error, StepError)) == ("dead", True), run
        assert text in str(run.error)

    return refused


@pytest.fixture
def effect(ran):
    """`effect("a", fails=2)` notes that it ran, and raises the first two times."""

    def effect(name, fails=0, error=OSError):
        ran.append(name)
        if ran.count(name) <= fails:
            raise error(f"{name} failed")
        return name

    return effect
