from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest

from mainline_jobs.model import Failure, Outcome
from mainline_jobs.store import sandbox, workers
from mainline_jobs.worker.upkeep import duties
from mainline_jobs.worker.upkeep.heartbeat import Contact
from tests.faults.support import groups, send, timings
from tests.store.claiming import claim_one
from tests.support import count_states, endings, wait_until


def add_finished(database, count, state, age, cancelled=False, result_ttl=None):
    database.query(
        """
        WITH job AS (
            INSERT INTO dramatiq.queue
                (message_id, queue_name, state, kind, message, mtime, cancelled, result_ttl)
            SELECT gen_random_uuid(), 'work', %s, 'old', '{}', now() - %s, %s, now() + %s::interval
            FROM generate_series(1, %s)
            RETURNING message_id
        )
        INSERT INTO dramatiq.attempt (message_id, claim, attempt, queue_name, kind, ended_at, ending)
        SELECT message_id, 1, 1, 'work', 'old', now(), 'retry' FROM job
        """,
        (state, age, cancelled, result_ttl, count),
    )


def test_pruning_takes_one_batch_at_a_time_and_comes_straight_back_for_more(database):
    add_finished(database, duties.PRUNE_BATCH + 10, "done", timedelta(days=8))
    pruner = duties.Pruner(lambda: ["work"], timings())
    with database.connect() as connection:
        soon = pruner.run(connection)
        assert count_states(database) == {"done": 10}
        assert soon < pruner.run(connection)
    assert database.query("SELECT count(*) FROM dramatiq.attempt") == [(0,)]


def test_pruning_keeps_dead_jobs_recent_ones_and_results_within_their_ttl(database):
    old = timedelta(days=8)
    add_finished(database, 1, "rejected", old)
    add_finished(database, 2, "rejected", old, cancelled=True)
    add_finished(database, 4, "done", timedelta(days=6))
    add_finished(database, 8, "done", old, result_ttl=timedelta(hours=1))
    add_finished(database, 16, "done", old, result_ttl=timedelta(hours=-1))
    with database.connect() as connection:
        duties.Pruner(lambda: ["work"], timings()).run(connection)
    assert count_states(database) == {"dead": 1, "done": 12}


def test_last_outcomes_that_cannot_be_stored_do_not_stop_the_rescue(app, database):
    job, gone = send(app, "quick"), workers.Identity("work")
    with database.connect() as connection:
        epoch = workers.enter(connection, gone, epoch=0, budget=1, routes={})
        claim = claim_one(connection, gone, epoch, "quick")
        outcome = Outcome(job, claim, "dead", failure=Failure("Error", "\0"))
        workers.leave_running(connection, gone, [outcome])
    with database.connect() as connection:
        wait_until(
            lambda: duties.Rescuer(Contact("me"), timings()).run(connection) and endings(database, job)
        )
    assert endings(database, job) == [("interrupted", None)]


def test_the_registry_outlasts_a_last_worker_that_leaves_during_a_tidy(broker, routed, database):
    routed(actor_name="job")(lambda: None)
    with database.connect() as connection:
        broker.publish(connection)
        workers.enter(connection, workers.Identity("work"), epoch=0, budget=1, routes={"job": "work"})
        # A tidy calls this after it has seen a worker, and before it forgets anything.
        connection.query(
            """
            CREATE OR REPLACE FUNCTION dramatiq.stand_in() RETURNS void LANGUAGE sql
            AS 'DELETE FROM dramatiq.worker'
            """
        )
        workers.tidy(connection)
    assert groups(database) == []
    assert database.query("SELECT kind, name FROM dramatiq.route, dramatiq.declared_queue") == [
        ("job", "work")
    ]


def test_a_worker_that_froze_while_reading_a_large_reply_is_rescued(database):
    rescuer = duties.Rescuer(Contact("me"), timings(stale=0, silent=0))
    with database.connect() as frozen, database.connect() as connection:
        workers.enter(frozen, workers.Identity("work"), epoch=0, budget=1, routes={})
        # Like a claim, it holds the worker's row until the whole reply has been sent.
        frozen.begin_query("SELECT repeat('x', 50000000) FROM dramatiq.worker FOR KEY SHARE")
        sending = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event = 'ClientWrite'"
        wait_until(lambda: database.query(sending, [frozen.session]))
        wait_until(lambda: rescuer.run(connection) and not groups(database))


@pytest.mark.parametrize(("sessions", "allowed"), [("{0}", 60), (None, 600)], ids=["disconnected", "pooled"])
def test_a_worker_with_longer_timings_than_its_rescuers_is_judged_by_its_own(database, sessions, allowed):
    with database.connect() as connection:
        patient = timings(stale=60, silent=600)
        workers.enter(connection, workers.Identity("work"), epoch=0, budget=1, routes={}, timings=patient)
        opened_at = connection.opened_at

        def is_rescued(quiet, in_touch):
            sql = "UPDATE dramatiq.worker SET sessions = %s, heartbeat_at = now() - %s"
            database.query(sql, (sessions, timedelta(seconds=quiet)))
            connection.opened_at = opened_at - in_touch
            duties.Rescuer(Contact("me"), timings(stale=4, silent=9)).run(connection)
            return not groups(database)

        assert not is_rescued(quiet=allowed - 30, in_touch=3600)
        assert not is_rescued(quiet=allowed + 1, in_touch=10)
        assert is_rescued(quiet=allowed + 1, in_touch=61)


def test_a_child_is_not_stranded_when_its_parent_matched_a_unique_key_in_an_open_transaction(
    broker, routed, database, url
):
    step = routed(actor_name="step")(lambda: None)
    waiting = step.send_with_options(unique_key="k", delay=timedelta(hours=1))
    parent = step.message_with_options(unique_key="k")
    with closing(psycopg2.connect(url)) as caller, database.connect() as connection:
        with broker.using(caller):
            broker.enqueue(parent)
        step.send_with_options(after=[parent])
        sandbox.release(connection, ["work"])
        caller.commit()
        while sandbox.release(connection, ["work"]):
            pass
    assert database.query("SELECT parent::text FROM dramatiq.dependency") == [(waiting.message_id,)]


def test_the_table_is_set_up_for_a_queues_churn(database):
    [(options,)] = database.query("SELECT reloptions FROM pg_class WHERE oid = 'dramatiq.queue'::regclass")
    settings = dict(option.split("=") for option in options)
    assert int(settings["fillfactor"]) < 100
    assert float(settings["autovacuum_vacuum_scale_factor"]) <= 0.01
