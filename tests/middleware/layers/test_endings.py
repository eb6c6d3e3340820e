import threading
import time
from datetime import timedelta

import pytest
from dramatiq.middleware import SkipMessage
from dramatiq.results import ResultMissing, Results
from dramatiq.results.backends import StubBackend

from mainline_middleware import Snooze, current_job
from tests.middleware.support import spin, until

pytestmark = pytest.mark.dramatiq


def test_a_snoozed_job_runs_later_without_an_attempt_or_a_failure(app):
    runs = []

    @app.actor
    def work():
        runs.append((current_job().attempt, time.time()))
        if len(runs) == 1:
            raise Snooze(timedelta(milliseconds=60))

    work.send()
    app.settle(2)
    assert [attempt for attempt, _ in runs] == [1, 1]
    assert runs[1][1] - runs[0][1] >= 0.059
    assert (app.outcomes.errors, app.outcomes.dead) == ([], [])
    assert app.count(status="snoozed") == app.count(status="ok") == 1


def test_a_snooze_stores_no_result(app):
    backend = StubBackend()
    app.broker.add_middleware(Results(backend=backend), before=type(app.chain))

    @app.actor(store_results=True)
    def work():
        raise Snooze(timedelta(hours=1))

    message = work.send()
    app.settle(1)
    with pytest.raises(ResultMissing):
        message.get_result(backend=backend)


def test_a_snooze_that_cannot_be_enqueued_is_dead_rather_than_lost(app):
    @app.actor
    def work():
        del app.broker.queues[f"{app.queue}.DQ"]
        raise Snooze(timedelta(hours=1))

    message = work.send()
    app.settle(1)
    assert app.outcomes.dead == [message.message_id]


def test_a_layer_can_snooze(app):
    def later(job, proceed):
        raise Snooze(timedelta(hours=1))

    app.chain.add_layer(later)
    app.actor(spin).send()
    app.settle(1)
    assert app.count(status="snoozed") == 1


@pytest.mark.parametrize("delay", [30, None, timedelta(seconds=-1), timedelta.max])
def test_snooze_refuses_what_is_not_a_delay(delay):
    with pytest.raises((TypeError, ValueError), match="Snooze takes"):
        Snooze(delay)


@pytest.mark.parametrize("clean_up", [lambda: None, lambda: 1 / 0])
def test_a_cancelled_job_is_interrupted_and_never_retried(app, clean_up):
    jobs = []

    @app.actor(max_retries=5, min_backoff=1)
    def work():
        try:
            jobs.append(current_job())
            spin()
        finally:
            clean_up()

    message = work.send()
    app.start()
    until(lambda: jobs)[0].cancel()
    assert jobs[0].cancelled
    app.settle(1)
    assert (jobs[0].ending, app.outcomes.errors, app.outcomes.dead) == ("cancelled", [], [message.message_id])
    assert (app.count(status="cancelled"), app.active()) == (1, 0)


@pytest.mark.parametrize(("method", "ending"), [("cancel", "cancelled"), ("shut_down", "interrupted")])
def test_a_job_stopped_before_it_starts_never_calls_its_actor(app, method, ending):
    calls = []
    job = app.job(app.actor(lambda: calls.append(1), actor_name="work"))
    getattr(job, method)()
    with pytest.raises(SkipMessage):
        app.run(job)
    assert (job.ending, calls) == (ending, [])


def test_shutdown_hands_back_the_jobs_that_asked_for_notice_and_lets_the_others_finish(app):
    notified = threading.Event()

    @app.actor(notify_shutdown=True)
    def work(wants_notice):
        try:
            started.append(1)
            until(notified.is_set)
        finally:
            if wants_notice:
                notified.set()

    started = []
    work.send(True)
    work.send_with_options(args=(False,), notify_shutdown=False)
    app.start(threads=2)
    until(lambda: len(started) == 2)
    app.chain.before_worker_shutdown(app.broker, app.worker)
    app.settle(3)
    assert (app.count(status="snoozed"), app.count(status="ok", attempt="1")) == (1, 2)
    assert (app.outcomes.errors, app.outcomes.dead) == ([], [])


def test_an_actors_own_skip_is_acknowledged_and_not_run_again(app):
    @app.actor
    def work():
        raise SkipMessage

    work.send()
    app.settle(1)
    app.broker.join(app.queue)
    assert (app.outcomes.results, app.outcomes.errors, app.outcomes.dead) == ([], [], [])
    assert app.count() == app.count(status="ok") == 1
