import uuid

import pytest
from click.testing import CliRunner

from mainline_jobs.cli import main
from tests.support import count_states, job_row, wait_for_state, wait_until

APP = """
    registry.add_queue("work", budget=1)
    registry.add_kind("spin", queue="work")
    registry.add_kind("quick", queue="work")

    @actor
    def spin():
        note("spin")
        while True:
            time.sleep(0.01)

    @actor
    def quick():
        note("quick")
"""


@pytest.fixture
def command(url):
    """Run a command in this process, with a database and no app. Returns its exit code and output."""

    def command(*arguments):
        result = CliRunner().invoke(main, arguments, env={"DATABASE_URL": url}, catch_exceptions=False)
        return result.exit_code, result.output.strip()

    return command


@pytest.fixture
def work(broker, database, routed):
    routed("other", actor_name="other")(lambda: None)
    work = routed(actor_name="work")(lambda: None)
    database.retrying(broker.publish)
    return work


def test_orders_reach_a_running_worker_and_outlast_it(app, command):
    # Before any worker has published these names, so that only the app knows them.
    assert app.write(APP).run("pause", "--kind", "quick").returncode == 0
    assert command("budget", "work", "2")[0] == 1
    assert app.run("budget", "work", "2").returncode == 0
    ids = app.python("for one in (quick, spin, spin, spin): print(one.send().message_id)").split()
    worker = app.worker()
    wait_until(lambda: app.notes == ["spin", "spin"])

    assert command("pause", "work") == (0, "Paused work. Its running jobs will finish.")
    assert command("cancel", "--kind", "spin") == (0, "Cancelled 3 jobs.")
    wait_until(lambda: count_states(app.database) == {"cancelled": 3, "ready": 1})
    worker.kill()
    worker = app.worker()
    worker.wait_for_log("The budget of work is now 2")
    assert command("budget", "work", "--reset")[0] == command("resume", "--kind", "quick")[0] == 0
    worker.wait_for_log("The budget of work is now 1")
    assert app.notes == ["spin", "spin"]
    assert command("resume", "work") == (0, "Resumed work.")
    wait_for_state(app.database, ids[0], "done")


def test_jobs_are_changed_singly_or_by_filter(command, database, work):
    first, *_ = (work.send().message_id for _ in range(4))
    assert command("cancel", first.upper()) == (0, "Cancelled 1 job.")
    assert command("move", "--state", "cancelled", "--to", "other") == (0, "Moved 1 job.")
    assert command("retry", "--queue", "other") == (0, "Retried 1 job.")
    assert command("discard", "--queue", "work", "--state", "ready") == (0, "Discarded 3 jobs.")
    assert (count_states(database), job_row(database, first)["queue"]) == ({"ready": 1}, "other")


def test_a_named_job_that_was_not_changed_fails_the_command(command, work):
    code, output = command("cancel", work.send().message_id, str(uuid.uuid4()))
    assert code == 1
    assert "Cancelled 1 job." in output
    assert "1 did not match a job that is waiting or running. Now: 1 cancelled, 1 not found." in output


def test_a_bad_order_prints_its_fix_and_changes_nothing(command, database, work):
    work.send()
    for arguments, fix in {
        "pause wrok": "Did you mean 'work'",
        "pause": "exactly one of a queue",
        "budget work": "either THREADS or --reset",
        "budget work 2 --reset": "either THREADS or --reset",
        "budget work 0": "pause it",
        "cancel": "no jobs are chosen",
        "cancel 42": "is not a job's id",
        "retry --state failed": "The states are",
        "discard --queue work": "cannot be undone",
        "move --kind work --to othr": "Did you mean 'other'",
    }.items():
        code, output = command(*arguments.split())
        assert code != 0
        assert fix in output
    assert count_states(database) == {"ready": 1}
