"""A job cannot tell that it was replayed. `programs/` has the generator, the oracle and the longer run."""

import gc
import logging
from dataclasses import replace

import pytest

from mainline_jobs.store.databases import scratch_database_on
from tests.steps.programs.driver import open_driver
from tests.steps.programs.generator import Program
from tests.steps.programs.oracle import foresee
from tests.steps.programs.search import check, shrink
from tests.steps.programs.trial import Trial

# A run that has crashed drops the steps that it had not started.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(scope="module")
def driver(server_url):
    logging.disable()  # The programs fail on purpose.
    with scratch_database_on(server_url) as url, open_driver(url) as driver:
        yield driver
    gc.collect()  # Crashed runs leave coroutines, whose finalizers would otherwise run inside later tests.
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", range(1, 121, 40))
def test_a_generated_job_does_the_same_with_replays_and_crashes_as_without(driver, first):
    trials = check(driver, range(first, first + 40))

    for trial in trials:
        if trial.fault:
            pytest.fail(shrink(driver, trial).report(), pytrace=False)
    assert sum(trial.crashes for trial in trials) > 5 * 40
    assert {trial.ending[0] for trial in trials} == {"done", "dead", "cancelled"}


def test_programs_that_once_went_wrong_still_do_the_same(driver):
    """In the first two, another task ends the attempt just as a step fails and begins its backoff."""
    trials = check(driver, [5073, 8101, 4315, 12097, 18871])

    assert [trial.report() for trial in trials if trial.fault] == []


def test_steps_that_ran_again_after_a_lost_transaction_come_before_a_later_timeout(driver):
    source = """try:
    async with asyncio.timeout(3600):
        async with transaction():
            for i1 in range(2):
                try:
                    await step.arun('a', work, fails=KeyError, times=99)
                except KeyError:
                    seen.append(await step.arun('a', work))
        await step.asleep('a', hours(5))
except TimeoutError:
    pass"""
    body = [[line] for line in source.splitlines()]
    program = Program(seed=0, is_async=True, may_be_cancelled=False, body=body)
    trial = Trial(program, foresee(program), "after everything")

    driver.run([trial])

    assert (trial.fault, trial.ending[0]) == (None, "done")


def test_a_job_that_can_tell_is_found_out(driver):
    """Its step has a new name in each run, so the product has to run it again."""
    body = [["step.run(str(__import__('uuid').uuid4()), work)"], ["step.sleep('a', hours(1))"]]
    telling = Program(seed=0, is_async=False, may_be_cancelled=False, body=body)
    honest = replace(telling, body=[["step.run('a', work)"], body[1]])
    trials = [Trial(program, foresee(program), "never") for program in (telling, honest)]

    driver.run(trials)

    assert [trial.fault for trial in trials] == ["line 3 ran again after the job had gone on from it", None]
