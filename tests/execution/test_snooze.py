from datetime import timedelta

import pytest

from mainline_jobs import Snooze, current_job
from mainline_jobs.testing import open_sandbox
from tests.support import endings, job_row, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq
HOUR = timedelta(hours=1)


def test_a_snoozed_job_runs_again_later_without_using_an_attempt(database, routed, start_either_worker):
    seen = []

    @routed(max_retries=0, store_results=True)
    def poll():
        seen.append((current_job().attempt, current_job().scheduled_at))
        if len(seen) < 4:
            raise Snooze(timedelta(seconds=0.05))
        return "live"

    message = poll.send()
    start_either_worker()
    assert message.get_result(block=True, timeout=30_000) == "live"
    assert seen == [(1, job_row(database, message)["scheduled_at"])] * 4
    assert [ending for ending, _ in endings(database, message)] == ["snoozed"] * 3 + ["done"]
    times = database.query("SELECT started_at, ended_at FROM dramatiq.history ORDER BY 1")
    assert all(times[n + 1][0] - times[n][1] > timedelta(seconds=0.04) for n in range(3))


def test_a_snoozing_job_waits_in_the_database_and_frees_its_thread(database, routed, start_worker):
    @routed(budget=1)
    async def poll(snooze):
        if snooze:
            raise Snooze(HOUR)

    snoozing = poll.send(True)
    worker = start_worker()
    wait_until(lambda: endings(database, snoozing))
    wait_for_state(database, poll.send(False), "done")
    worker.stop()
    row = job_row(database, snoozing)
    assert (row["state"], row["attempt"]) == ("scheduled", 1)
    assert row["run_at"] - row["started_at"] >= HOUR


def test_snoozes_leave_the_retries_as_they_were(broker, url, routed):
    script = iter([Snooze(HOUR), ValueError(), Snooze(HOUR), Snooze(HOUR), ValueError()])

    @routed(max_retries=1)
    def work():
        raise next(script)

    with open_sandbox(broker, url) as sandbox:
        work.send()
        runs = sandbox.drain(ahead=4 * HOUR, raise_errors=False)
    expected = [(1, "snoozed"), (1, "retry"), (2, "snoozed"), (2, "snoozed"), (2, "dead")]
    assert [(run.attempt, run.ending) for run in runs] == expected


def test_nothing_follows_from_a_snooze(broker, url, routed):
    follow = routed(actor_name="follow")(lambda *args: None)

    @routed()
    def poll():
        raise Snooze(HOUR)

    with open_sandbox(broker, url) as sandbox:
        message = poll.message_with_options(on_success=follow, on_failure=follow)
        (message | follow.message()).run()
        follow.send_with_options(after=[message])
        assert [run.kind for run in sandbox.drain(ahead=2 * HOUR)] == ["poll"] * 3
