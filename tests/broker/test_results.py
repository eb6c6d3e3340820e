from datetime import timedelta

import pytest
from dramatiq.results import ResultFailure, ResultMissing, Results, ResultTimeout
from dramatiq.results.backends import StubBackend

from tests.support import endings, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq


@pytest.fixture
def echo(routed):
    return routed(actor_name="echo", store_results=True)(lambda value: value)


def test_a_result_is_missing_until_the_job_is_done(start_either_worker, echo):
    message = echo.send(1)
    with pytest.raises(ResultMissing):
        message.get_result()
    with pytest.raises(ResultTimeout):
        message.get_result(block=True, timeout=timedelta(milliseconds=10))
    start_either_worker()
    assert message.get_result(block=True, timeout=30_000) == message.get_result() == 1


def test_results_come_back_exactly(start_worker, echo):
    start_worker()
    for value in (None, False, "", {"b": 1, "a": 1e22}, "\0\ud800", float("nan"), {"base64": "AAAA"}):
        assert repr(echo.send(value).get_result(block=True, timeout=30_000)) == repr(value)


def test_a_result_is_stored_only_on_request_and_only_for_its_ttl(database, start_worker, echo):
    start_worker()
    unstored = echo.send_with_options(args=(1,), store_results=False)
    brief = echo.send_with_options(args=(1,), result_ttl=timedelta(milliseconds=1))
    wait_for_state(database, unstored, "done")
    wait_for_state(database, brief, "done")
    wait_until(lambda: database.query("SELECT max(result_ttl) < now() FROM dramatiq.queue")[0][0])
    for message in (unstored, brief):
        with pytest.raises(ResultMissing):
            message.get_result()


def test_a_job_that_will_be_retried_has_no_failure_yet(database, routed, start_worker):
    failing = routed(actor_name="failing", store_results=True, min_backoff=3_600_000)(lambda: 1 / 0)
    start_worker()
    wait_for_state(database, message := failing.send(), "retrying")
    with pytest.raises(ResultMissing):
        message.get_result()


def test_a_result_that_cannot_be_stored_makes_the_job_dead_at_once(database, routed, start_worker):
    values = [{1, 2}, "x" * (16 * 2**20 + 1)]
    give = routed(actor_name="give", store_results=True)(lambda n: values[n])
    start_worker()
    for n, reason in enumerate(["its result cannot be encoded", "its result takes it past 16 MiB"]):
        message = give.send(n)
        with pytest.raises(ResultFailure, match=reason):
            message.get_result(block=True, timeout=30_000)
        assert endings(database, message) == [("dead", "MessageError")]


def test_results_middleware_without_a_backend_sets_the_defaults_of_ours(broker, routed, start_worker):
    broker.add_middleware(Results(backend=None, store_results=True))
    answer = routed(actor_name="answer")(lambda: 42)
    start_worker()
    assert answer.send().get_result(block=True, timeout=30_000) == 42


def test_another_backend_takes_the_place_of_ours(broker, database, routed, start_either_worker):
    broker.add_middleware(Results(backend=StubBackend()))
    invert = routed(actor_name="invert", store_results=True, max_retries=0)(lambda x: 1 / x)
    start_either_worker()
    message = invert.send(4)
    assert message.get_result(block=True, timeout=30_000) == 0.25
    with pytest.raises(ResultFailure, match="ZeroDivisionError"):
        invert.send(0).get_result(block=True, timeout=30_000)
    wait_for_state(database, message, "done")
    assert database.query("SELECT count(result) FROM dramatiq.job") == [(0,)]
