"""The record of attempts, and outcomes that the database refuses."""

import logging
import threading

import pytest

from mainline_jobs import DatabaseUnavailable, current_job
from mainline_jobs.model import MAX_ERROR_BYTES, Outcome
from mainline_jobs.store import claims
from mainline_jobs.worker.claiming.refused_outcomes import Refused
from tests.store.claiming import claim_now
from tests.support import endings, job_row, wait_for_state, wait_until


def test_every_attempt_is_on_record_with_its_worker_times_and_error(routed, start_worker, database):
    @routed(min_backoff=1, max_backoff=1)
    def flaky():
        if (attempt := current_job().attempt) < 3:
            raise ValueError(f"failure {attempt}")

    worker = start_worker()
    wait_for_state(database, flaky.send(), "done")
    rows = database.query(
        """
        SELECT attempt, ending, error, split_part(traceback, E'\\n', 2) LIKE '%in flaky', worker,
            ready_at <= started_at + interval '1 s' AND started_at <= ended_at
        FROM dramatiq.history ORDER BY attempt
        """
    )
    me = worker.consumers["work"].identity.id
    assert rows == [
        (1, "retry", "failure 1", True, me, True),
        (2, "retry", "failure 2", True, me, True),
        (3, "done", None, None, me, True),
    ]


def test_the_record_keeps_the_latest_fifty_attempts_each_cut_to_size(routed, start_worker, database, caplog):
    caplog.set_level(logging.CRITICAL)

    @routed(max_retries=59, min_backoff=1, max_backoff=1)
    def hopeless():
        raise ValueError("é" * 50_000)

    start_worker()
    wait_for_state(database, hopeless.send(), "dead")
    rows = database.query("SELECT attempt, octet_length(error || traceback) FROM dramatiq.history ORDER BY 1")
    assert [attempt for attempt, _ in rows] == list(range(11, 61))
    assert max(size for _, size in rows) <= MAX_ERROR_BYTES


def test_an_outcome_that_the_database_refuses_is_dead_and_holds_up_no_other(routed, start_worker, database):
    database.query("ALTER TABLE dramatiq.queue ADD CHECK (result::text <> '13')")

    @routed(budget=8, store_results=True)
    def echo(n):
        return n

    messages = [echo.send(n) for n in range(20)]
    start_worker()
    for n, message in enumerate(messages):
        wait_for_state(database, message, "dead" if n == 13 else "done")
    [(error,)] = database.query("SELECT error FROM dramatiq.history WHERE ending = 'dead'")
    assert "could not be stored" in error
    assert "check constraint" in error


def test_refused_outcomes_cost_their_queue_no_pause_and_no_reconnect(routed, start_worker, database, caplog):
    database.query("ALTER TABLE dramatiq.queue ADD CHECK (result IS NULL)")

    @routed(store_results=True)
    def refused():
        return 13

    start_worker()
    epochs = set()
    for _ in range(3):
        wait_for_state(database, refused.send(), "dead")
        epochs.update(database.query("SELECT epoch FROM dramatiq.worker"))
    assert len(epochs) == 1
    assert "cannot claim" not in caplog.text


def test_a_refusal_that_is_not_the_outcomes_fault_leaves_it_as_it_is(routed, start_worker, database, caplog):
    database.query(
        """
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE insufficient_privilege; END';
        CREATE TRIGGER refuse BEFORE INSERT ON dramatiq.attempt EXECUTE FUNCTION refuse()
        """
    )

    @routed(min_backoff=1, max_backoff=1)
    def flaky():
        if current_job().attempt == 1:
            raise ValueError

    start_worker()
    message = flaky.send()
    wait_until(lambda: "is set aside" in caplog.text)
    database.query("DROP TRIGGER refuse ON dramatiq.attempt")
    wait_until(lambda: job_row(database, message)["state"] in ("done", "dead"))
    assert endings(database, message) == [("retry", "ValueError"), ("done", None)]


@pytest.mark.parametrize(("losses", "tried_alone"), [(1, False), (2, True)])
def test_outcomes_are_tried_alone_only_if_two_trips_that_carried_them_were_lost(
    routed, start_worker, database, monkeypatch, losses, tried_alone
):
    trip, end_alone = claims.trip, claims.end_alone
    running, outage = threading.Event(), threading.Event()
    lost, alone = [], []

    def lossy_trip(connection, request, outcomes, timeout):
        if outcomes and len(lost) < losses:
            lost.append(outcomes)
        elif running.is_set() and not lost:
            outage.set()
        else:
            return trip(connection, request, outcomes, timeout)
        raise DatabaseUnavailable("The connection was lost.")

    def noted_end_alone(connection, queue, outcome, **options):
        alone.append(outcome)
        return end_alone(connection, queue, outcome, **options)

    monkeypatch.setattr(claims, "trip", lossy_trip)
    monkeypatch.setattr(claims, "end_alone", noted_end_alone)

    @routed()
    def end_in_an_outage():
        running.set()
        outage.wait(30)

    start_worker()
    message = end_in_an_outage.send()
    assert running.wait(30)
    end_in_an_outage.send()  # This causes a trip, which is lost with no outcomes.
    wait_for_state(database, message, "done")
    assert (outage.is_set(), len(lost), bool(alone)) == (True, losses, tried_alone)


def test_an_outcome_outlasts_the_servers_own_trouble_though_a_plainer_one_would_be_stored(
    routed, broker, database
):
    message = routed(actor_name="work")(lambda: None).send()
    claim_now(database, broker.registry.queues["work"], ["work"], free=1)
    [(number,)] = database.query("SELECT claim FROM dramatiq.queue")
    refused = Refused("work")
    refused.add("its claim", Outcome(message.message_id, number, "done", result="13", result_ttl=60))
    troubles = ("out_of_memory", "io_error", "lock_not_available", "deadlock_detected")
    for code in (*troubles, "insufficient_privilege", "index_corrupted"):
        database.query(f"""
            CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {code}; END';
            CREATE OR REPLACE TRIGGER refuse BEFORE UPDATE ON dramatiq.queue
            FOR EACH ROW WHEN (NEW.result IS NOT NULL) EXECUTE FUNCTION refuse()
        """)
        for _ in range(12):
            assert database.borrow(refused.try_next) is None, code
    database.query("DROP TRIGGER refuse ON dramatiq.queue")
    assert database.borrow(refused.try_next) == "its claim"
    assert database.query("SELECT state, result::text FROM dramatiq.job") == [("done", "13")]
