from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import current_job
from tests.support import count_states, endings, job_row, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

HOUR = timedelta(hours=1)


def fail():
    raise ValueError("no")


def backoff(database, message):
    wait_for_state(database, message, "retrying")
    sql = "SELECT run_at - ended_at FROM dramatiq.job JOIN dramatiq.history USING (id) WHERE id = %s"
    return database.query(sql, [message.message_id])[0][0]


def test_a_job_gets_25_attempts_by_default(database, routed, start_worker):
    attempts = []

    @routed(min_backoff=0, max_backoff=0)
    def hopeless():
        attempts.append((current_job().attempt, current_job().message.options.get("retries", 0)))
        raise ValueError

    start_worker()
    wait_for_state(database, hopeless.send(), "dead")
    assert attempts == [(n + 1, n) for n in range(25)]


def test_max_retries_of_a_send_overrides_the_actors(database, routed, start_either_worker):
    failing = routed(max_retries=2, min_backoff=1)(fail)
    start_either_worker()
    for message, retries in (failing.send(), 2), (failing.send_with_options(max_retries=0), 0):
        wait_for_state(database, message, "dead")
        assert endings(database, message) == [("retry", "ValueError")] * retries + [("dead", "ValueError")]


@pytest.mark.parametrize("hour", [HOUR, 3_600_000])
def test_backoffs_wait_in_the_database(database, routed, start_worker, hour):
    failing = routed(min_backoff=hour * 10)(fail)

    @routed()
    def later():
        raise dramatiq.Retry(delay=hour)

    start_worker()
    # Dramatiq's jitter stays within a factor of two.
    assert 5 * HOUR <= backoff(database, failing.send()) <= 20 * HOUR
    assert HOUR / 2 <= backoff(database, failing.send_with_options(max_backoff=hour)) <= HOUR
    assert HOUR <= backoff(database, failing.send_with_options(min_backoff=hour * 2)) <= 4 * HOUR
    assert backoff(database, later.send()) == HOUR


def test_retry_uses_an_attempt(database, routed, start_either_worker):
    @routed(max_retries=1)
    def insist():
        raise dramatiq.Retry(delay=timedelta(milliseconds=1))

    start_either_worker()
    wait_for_state(database, message := insist.send(), "dead")
    assert endings(database, message) == [("retry", "Retry"), ("dead", "Retry")]


def test_an_error_in_throws_is_not_retried(database, routed, start_either_worker):
    failing = routed(throws=(KeyError, ValueError))(fail)
    start_either_worker()
    wait_for_state(database, message := failing.send(), "dead")
    assert endings(database, message) == [("dead", "ValueError")]


def test_retry_when_decides_in_place_of_max_retries(database, routed, start_worker):
    asked = []

    def retry_when(retries, error):
        asked.append((retries, str(error)))
        return retries < 2

    failing = routed(retry_when=retry_when, max_retries=0, min_backoff=1)(fail)
    start_worker()
    wait_for_state(database, failing.send(), "dead")
    assert asked == [(0, "no"), (1, "no"), (2, "no")]


def test_an_error_in_retry_when_leaves_the_job_dead_with_both_errors(database, routed, start_either_worker):
    failing = routed(retry_when=lambda retries, error: 1 / 0)(fail)
    start_either_worker()
    wait_for_state(database, failing.send(), "dead")
    [(error_type, error)] = database.query("SELECT error_type, error FROM dramatiq.history")
    assert error_type == "ValueError"
    assert "ZeroDivisionError" in error


def test_on_retry_exhausted_is_sent_once(database, routed, start_either_worker):
    calls = []
    gave_up = routed(actor_name="gave_up")(lambda message, info: calls.append((message["message_id"], info)))
    failing = routed(max_retries=1, min_backoff=1, on_retry_exhausted=gave_up)(fail)
    start_either_worker()
    message = failing.send()
    wait_until(lambda: count_states(database) == {"dead": 1, "done": 1})
    assert calls == [(message.message_id, {"retries": 1, "max_retries": 1})]


def test_a_job_past_max_age_is_dead_without_running(broker, database, routed, start_either_worker):
    ran = []
    fresh = routed(actor_name="fresh", max_age=HOUR)(lambda name: ran.append(name))
    old = fresh.message("old")
    old = broker.enqueue(old.copy(message_timestamp=old.message_timestamp - 2 * 3_600_000))
    hasty = fresh.send_with_options(args=("hasty",), max_age=timedelta(milliseconds=1), delay=20)
    fresh.send("new")
    start_either_worker()
    wait_until(lambda: count_states(database) == {"dead": 2, "done": 1})
    assert ran == ["new"]
    assert job_row(database, old)["attempt"] == job_row(database, hasty)["attempt"] == 1


def test_a_time_limit_may_be_a_timedelta(database, routed, start_worker):
    @routed(max_retries=0)
    def spin():
        while True:
            pass

    start_worker()
    wait_for_state(database, message := spin.send_with_options(time_limit=timedelta(seconds=0.02)), "dead")
    assert endings(database, message) == [("dead", "TimeLimitExceeded")]


def test_a_job_that_changes_its_arguments_is_retried_with_the_originals(
    database, routed, start_either_worker
):
    seen = []

    @routed(max_retries=2, min_backoff=1)
    def consume(items, *, more):
        seen.append((items.copy(), more.copy()))
        items.pop()
        more["unencodable"] = object()
        raise ValueError

    start_either_worker()
    wait_for_state(database, consume.send([1, 2], more={"a": 1}), "dead")
    assert seen == [([1, 2], {"a": 1})] * 3
