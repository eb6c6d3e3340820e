"""Jobs that nothing will ever wake. No known fault leaves one, so each test removes what would have woken it.

That nothing else is reported, whatever is in flight, is checked after every move in `tests/lifecycle`.
"""

import re
import shlex
from datetime import timedelta

import pytest

from mainline_jobs import step
from mainline_jobs.insight.doctor import jobs
from mainline_jobs.routing import Queue
from mainline_jobs.store.reading import invariants
from tests.cli.in_process import command_fixture  # noqa: F401
from tests.store.claiming import claim_now
from tests.support import state_of, wait_until

LOSE_NOTES = "DELETE FROM dramatiq.changed_parent; DELETE FROM dramatiq.changed_key"
FINISH = "UPDATE dramatiq.queue SET state = 'done', claim = NULL, hold = NULL WHERE message_id = %s"


@pytest.fixture
def work(routed):
    @routed(budget=2)
    def work(wait=None):
        if wait == "signal":
            step.wait_for("go")
        elif wait == "event":
            step.wait_for_event("dawn")
        elif wait == "call":
            step.call("child", [work.message_with_options(delay=timedelta(hours=1))])

    return work


@pytest.fixture
def suspended(work, database, start_worker):
    def suspended(wait):
        worker, message = start_worker(), work.send(wait)
        wait_until(lambda: state_of(database, message) in ("scheduled", "blocked"))
        worker.stop(grace=5)
        return message

    return suspended


def findings(database):
    return list(jobs.stuck(invariants.stuck(database)))


@pytest.fixture
def cure(database, command, url, start_worker):
    def cure(message, cause):
        [found] = findings(database)
        assert (found.severity, found.problem) == ("error", f"Nothing will ever wake 1 job, {cause}.")
        [fix] = re.findall(r"`mainline-jobs (.*?)`", found.fix)
        assert fix == f"retry {message.message_id}"
        assert command(*shlex.split(fix), DATABASE_URL=url).exit_code == 0
        assert findings(database) == []
        start_worker()
        wait_until(lambda: state_of(database, message) == "done")

    return cure


@pytest.mark.parametrize("status", ["wait", "met"], ids=["never told", "never freed"])
def test_a_child_of_finished_parents_is_found_and_retry_frees_it(work, database, cure, status):
    child = work.send_with_options(after=[parent := work.send()])
    database.query(FINISH, [parent.message_id])
    assert findings(database) == []
    database.query("UPDATE dramatiq.dependency SET status = %s", [status])
    cure(child, "blocked by jobs that have finished")


def test_a_caller_whose_children_have_finished_is_found_and_retry_frees_it(suspended, database, cure):
    caller = suspended("call")
    database.query(LOSE_NOTES)
    assert findings(database) == []
    database.query(FINISH, database.query("SELECT child FROM dramatiq.called")[0])
    cure(caller, "blocked by jobs that have finished")


@pytest.mark.parametrize("wait", ["signal", "event"])
def test_a_job_that_missed_its_wake_up_is_found_and_retry_frees_it(suspended, broker, database, cure, wait):
    message = suspended(wait)
    broker.signal(message, "go") if wait == "signal" else broker.set_event("dawn")
    assert findings(database) == []
    database.query(f"SELECT dramatiq.announce_events(); {LOSE_NOTES}")
    cure(message, "suspended in a step whose wait is over")


def test_a_job_parked_behind_a_free_key_is_found_and_retry_frees_it(work, database, cure):
    first, second = (work.send_with_options(concurrency_key="k") for _ in range(2))
    claim_now(database, Queue("work", 2), ["work"], 2)
    assert findings(database) == []
    database.query(FINISH, [first.message_id])
    cure(second, "parked behind a concurrency key that no job has")


def test_a_job_whose_worker_is_off_the_record_is_found_and_retry_frees_it(work, database, cure):
    message = work.send()
    claim_now(database, Queue("work", 2), ["work"], 1)
    assert findings(database) == []
    database.query("DELETE FROM dramatiq.worker")
    cure(message, "claimed by a worker that is no longer on record")


def test_jobs_that_wait_for_each_other_are_found_and_the_fix_parts_them(work, broker, database, command, url):
    circle = [work.message() for _ in range(3)]
    broker.enqueue_many(one.copy(options={"after": [circle[n - 1]]}) for n, one in enumerate(circle))
    work.send_with_options(after=[circle[0], work.message()])
    [found] = findings(database)
    assert found.problem == "Jobs wait for each other in 1 circle, so they will never start."
    [fix] = re.findall(r"`mainline-jobs (.*?)`", found.fix)
    assert command(*shlex.split(fix), DATABASE_URL=url).exit_code == 0
    assert findings(database) == []


def test_doctor_exits_with_3_and_names_only_the_first_of_many(work, broker, database, command, url):
    broker.enqueue_many(work.message() for _ in range(invariants.EXAMPLES + 5))
    database.query("UPDATE dramatiq.queue SET hold = 'parents'")
    done = command("doctor", DATABASE_URL=url)
    assert done.exit_code == 3
    assert "Nothing will ever wake 25 jobs" in done.output
    assert len(re.findall(r"[0-9a-f-]{36}", done.output)) == invariants.EXAMPLES
