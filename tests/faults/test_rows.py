"""Databases as they are run, and rows that must not stop a queue."""

import itertools
import threading
from contextlib import closing
from datetime import timedelta

import dramatiq
import psycopg2
import pytest

from mainline_jobs import Broker, Registry, actor, current_job
from mainline_jobs.store import Database, address, claims, migrate, workers
from mainline_jobs.worker import Worker
from mainline_jobs.worker.claiming import dispatcher
from tests.store.claiming import claim_now
from tests.support import QUICK, count_states, endings, wait_for_state, wait_until


@pytest.mark.parametrize(("encoding", "stored"), [("SQL_ASCII", "café 日"), ("LATIN1", r"caf\xe9 \u65e5")])
def test_an_error_is_recorded_whatever_the_databases_encoding(server_url, empty_url, encoding, stored):
    name = address.resolve(empty_url)["dbname"]
    with Database(server_url).connect() as admin:
        admin.query_alone(f"DROP DATABASE {name} WITH (FORCE)")
        admin.query_alone(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
    broker = Broker(empty_url, registry=Registry(), timings=QUICK)
    migrate(broker.database)
    broker.registry.add_queue("work", budget=2)
    broker.registry.add_kind("fail", queue="work")

    @actor(broker=broker, max_retries=0)
    def fail(text="café 日"):
        raise ValueError(text)

    worker = Worker(broker)
    worker.start()
    try:
        for options in ({}, {"args": ["café 日"], "tenant": "é", "concurrency_key": "é"}):
            wait_for_state(broker.database, fail.send_with_options(**options), "dead")
        errors = broker.database.query("SELECT error_type, error FROM dramatiq.history")
        assert errors == [("ValueError", stored)] * 2
    finally:
        worker.stop(grace=0)
        broker.close()


@pytest.mark.parametrize("code", ["raise_exception", "query_canceled", "internal_error"])
def test_an_outcome_that_keeps_failing_is_set_aside_whatever_the_code(routed, start_worker, database, code):
    database.query(f"""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {code}; END';
        CREATE TRIGGER refuse BEFORE UPDATE ON dramatiq.queue
        FOR EACH ROW WHEN (NEW.result::text = '13') EXECUTE FUNCTION refuse()
    """)
    echo = routed(budget=1, actor_name="echo", store_results=True)(lambda n: n)
    for n in range(10, 20):
        echo.send(n)
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 9, "dead": 1})
    [(error,)] = database.query("SELECT error FROM dramatiq.history WHERE ending = 'dead'")
    assert "could not be stored" in error


def test_a_row_that_stays_locked_holds_up_no_other_job_and_loses_nothing(routed, start_worker, database, url):
    finish = threading.Event()
    work = routed(budget=1, actor_name="work", store_results=True)(lambda: finish.wait(30))
    locked = work.send()
    start_worker()
    wait_for_state(database, locked, "running")
    with closing(psycopg2.connect(url)) as connection:
        connection.cursor().execute("SELECT FROM dramatiq.queue FOR UPDATE")
        finish.set()
        wait_for_state(database, work.send(), "done")
    assert locked.get_result(block=True, timeout=30_000) is True


def test_round_trips_are_bounded_in_bytes_both_ways(broker, routed, start_worker, database, monkeypatch):
    sizes, trip, together, ended = [], claims.trip, threading.Barrier(8), itertools.count(1)

    def measured(connection, request, outcomes=(), timeout=10):
        rows, report = trip(connection, request, outcomes, timeout)
        sizes.append((sum(len(row.message) for row in rows), sum(outcome.size for outcome in outcomes)))
        return rows, report

    def gather_all_outcomes(self, claim, outcome):
        self._outbox.add((claim, outcome))
        if next(ended) == 8:
            self.request_trip()

    monkeypatch.setattr(claims, "trip", measured)
    monkeypatch.setattr(dispatcher.Dispatcher, "_settle", gather_all_outcomes)
    echo = routed(budget=8, actor_name="echo", store_results=True)(lambda text: (together.wait(30), text)[1])
    broker.enqueue_many(echo.message("x" * 3_000_000) for _ in range(8))
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 8})
    assert max(max(both) for both in sizes) < 7_000_000


def test_no_statement_frees_more_than_a_batch_of_a_parents_children(broker, routed, start_worker, database):
    database.query("""
        CREATE FUNCTION bounded() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN ASSERT (SELECT count(*) FROM changed) <= 1000; RETURN NULL; END';
        CREATE TRIGGER bounded AFTER UPDATE ON dramatiq.dependency
        REFERENCING NEW TABLE AS changed EXECUTE FUNCTION bounded()
    """)
    order = []
    work = routed(budget=1, actor_name="work")(lambda name: order.append(name))
    for end in ("done", "discarded"):
        parent = work.message(end)
        children = [
            work.message_with_options(args=["child"], after=[parent], priority=5) for _ in range(2500)
        ]
        broker.enqueue_many([parent, *children, work.message_with_options(args=["urgent"], after=[parent])])
    assert broker.control.discard(parent) == 1
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 2502, "cancelled": 2501})
    assert order[:2] == ["done", "urgent"]


def test_a_job_whose_hand_back_fails_stops_no_other_rescue(broker, routed, database):
    work = routed(budget=5, actor_name="work")(lambda: None)
    bad, *_ = [work.send() for _ in range(5)]
    claim_now(database, broker.registry.queues["work"], ["work"], free=5)
    database.query(f"ALTER TABLE dramatiq.attempt ADD CONSTRAINT no CHECK (message_id <> '{bad.message_id}')")
    with database.connect() as connection:

        def rescue():
            workers.rescue(connection, "me", judging=True, stale=timedelta(0), silent=timedelta(0))
            return count_states(database)

        assert rescue() == {"ready": 4, "running": 1}
        database.query("ALTER TABLE dramatiq.attempt DROP CONSTRAINT no")
        assert rescue() == {"ready": 5}
    assert not database.query("SELECT 1 FROM dramatiq.worker")


def test_attempts_stay_in_order_whatever_the_claim_numbers_of_a_restored_database(
    routed, start_worker, database
):
    @routed(max_retries=0, store_results=True)
    def fail():
        raise ValueError(f"attempt {current_job().attempt}")

    sent = fail.send()
    start_worker()
    wait_for_state(database, sent, "dead")
    # As if the old cluster's transaction ids, or its clock, had been far ahead.
    database.query("UPDATE dramatiq.attempt SET claim = 9e18")
    fail.broker.control.retry(sent)
    wait_until(lambda: len(endings(database, sent)) == 2)
    with pytest.raises(dramatiq.results.ResultFailure, match="attempt 2"):
        sent.get_result()


def test_every_table_can_be_published_for_replication(database):
    assert not database.query("""
        SELECT relname FROM pg_class WHERE relnamespace = 'dramatiq'::regnamespace AND relkind = 'r'
            AND relreplident <> 'f'
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)
    """)


def test_a_claim_obeys_the_rate_limits_of_every_live_deploy_at_once(
    broker, routed, start_worker, database, url
):
    work = routed(actor_name="work", rate_limit=(2, timedelta(seconds=0.01)))(lambda: None)
    last = routed(actor_name="last", priority=1)(lambda: None)
    old = Broker(url, registry=Registry(), timings=QUICK)
    old.registry.add_queue("work", budget=2)
    old.registry.add_kind("work", queue="work")
    actor(lambda: None, actor_name="work", broker=old, rate_limit=(20, timedelta(hours=1)))
    worker = Worker(old)
    worker.start()
    try:
        start_worker()
        wait_until(lambda: len(database.query("SELECT 1 FROM dramatiq.rate_rule")) == 2)
        broker.enqueue_many(work.message() for _ in range(100))
        wait_until(lambda: count_states(database).get("done", 0) >= 20)
        for _ in range(3):
            wait_for_state(database, last.send_with_options(delay=30), "done")
        assert count_states(database) == {"done": 23, "ready": 80}
    finally:
        worker.stop(grace=0)
        old.close()
