"""The database crashes, or drops its connections."""

import signal

import dramatiq
import pytest

from mainline_jobs import Broker, Registry
from mainline_jobs.errors import DatabaseUnavailable
from tests.faults.support import (
    groups,
    open_gate,
    send,
    start,
    wait_for_heartbeats,
    wait_for_note,
    write,
)
from tests.support import count_states, endings, wait_for_state, wait_until

OTHER_SESSIONS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def test_nothing_is_lost_or_repeated_when_postgres_crashes_mid_drain(own_app, own_server, mode):
    app = write(
        own_app,
        """
        @job()
        def brief(n):
            time.sleep(0.005)
            note(n)
        """,
        budget=4,
    )
    workers = [start(app, *mode), start(app, *mode)]
    gated = send(app, "gated", "across")
    app.python("broker.enqueue_many(brief.message(n) for n in range(600))")
    wait_until(lambda: len(app.notes) > 20)
    own_server.stop("immediate")
    # It ends while there is nowhere to store its outcome.
    open_gate(app)
    wait_for_note(app, "end across")
    for worker in workers:
        worker.wait_for_log("cannot claim")
    own_server.start()
    send(app, "quick", "just then")

    wait_until(lambda: count_states(app.database) == {"done": 602})
    assert sorted(app.notes) == sorted([*map(str, range(600)), "start across", "end across", "ran just then"])
    assert endings(app.database, gated) == [("done", None)]


def test_the_first_worker_back_after_a_long_outage_waits_for_the_others(own_app, own_server):
    app = write(own_app, stale=2)
    job = send(app, "gated", "a")
    slow = start(app)
    wait_for_note(app, "start a")
    first = start(app)
    slow.signal(signal.SIGSTOP)
    own_server.stop("immediate")
    own_server.start()
    # As if it had been down for an hour.
    app.database.query("UPDATE dramatiq.worker SET heartbeat_at = heartbeat_at - interval '1 hour'")
    beaten = "SELECT 1 FROM dramatiq.worker WHERE pid = %s AND heartbeat_at > pg_postmaster_start_time() + %s"
    wait_until(lambda: app.database.query(beaten, [first.pid, "1.3 s"]))
    slow.signal(signal.SIGCONT)

    open_gate(app)
    wait_for_state(app.database, job, "done")
    assert endings(app.database, job) == [("done", None)]


def test_a_job_runs_once_when_the_connections_under_it_are_terminated(app, mode):
    write(app)
    job = send(app, "gated", "a")
    workers = [start(app, *mode)]
    wait_for_note(app, "start a")
    workers.append(start(app))
    app.database.query(f"SELECT pg_terminate_backend(pid) {OTHER_SESSIONS}")
    wait_for_heartbeats(app.database, 1.4)
    assert groups(app.database) == sorted(worker.pid for worker in workers)

    open_gate(app)
    wait_for_state(app.database, job, "done")
    assert app.notes == ["start a", "end a"]


def test_send_raises_while_the_database_is_down_and_works_once_it_is_back(own_app, own_server):
    registry = Registry()
    registry.add_queue("work", budget=1)
    registry.add_kind("quick", queue="work")
    broker = Broker(own_server.url, registry=registry)
    message = dramatiq.Message("work", "quick", (), {}, {})
    broker.database.query("SELECT 1")
    own_server.stop("immediate")
    with pytest.raises(DatabaseUnavailable, match="the database is unavailable"):
        broker.enqueue(message)
    own_server.start()
    broker.enqueue(message)
    broker.close()
    assert count_states(own_app.database) == {"ready": 1}


def test_statements_that_were_given_up_on_do_not_pile_up_behind_a_lock(database):
    waiting = f"SELECT 1 {OTHER_SESSIONS} AND wait_event_type = 'Lock'"
    with database.connect() as holder, database.connect() as impatient:
        holder.query("BEGIN; LOCK dramatiq.queue")
        impatient.begin_query("SELECT count(*) FROM dramatiq.queue")
        wait_until(lambda: database.query(waiting))
        with pytest.raises(DatabaseUnavailable, match="did not answer"):
            impatient.end_query(timeout=0)
        wait_until(lambda: not database.query(waiting))
