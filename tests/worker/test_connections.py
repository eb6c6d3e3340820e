"""A process's groups share its connections, and none suffers for another."""

import secrets
import threading
from types import SimpleNamespace

import pytest

from mainline_jobs.store import Database, claims, workers
from mainline_jobs.worker import connection_pool
from mainline_jobs.worker.upkeep.poller import Poller
from tests.faults.support import changed_url, timings, wait_for_health, wait_for_heartbeats, write
from tests.support import count_states, wait_for_state, wait_until

MANY = [f"queue_{n}" for n in range(30)]


@pytest.fixture
def limited_url(url, database):
    """Gives the URL of a role that may have so many connections."""
    role = f"limited_{secrets.token_hex(4)}"

    def limited_to(limit):
        database.query(f"""
            CREATE ROLE {role} LOGIN CONNECTION LIMIT {limit} IN ROLE pg_read_all_data, pg_write_all_data;
            GRANT EXECUTE ON ALL ROUTINES IN SCHEMA dramatiq TO {role}
        """)
        return changed_url(url, user=role)

    yield limited_to
    database.query(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_idle_groups_cost_no_connection_no_thread_and_no_trip(
    broker, routed, start_worker, database, monkeypatch
):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.2)
    trips, trip = [], claims.trip
    monkeypatch.setattr(claims, "trip", lambda *args: trips.append(args[1].queue) or trip(*args))
    for queue in MANY:
        routed(queue, actor_name=queue)(lambda: None)
    before = set(threading.enumerate())
    worker = start_worker()
    wait_until(lambda: all(group.answered for group in worker.groups))

    def is_quiet():
        trips.clear()
        wait_for_heartbeats(database, 0.3)
        sessions = database.query("SELECT DISTINCT cardinality(sessions) FROM dramatiq.worker")
        return not trips and sessions == [(2,)] and len(set(threading.enumerate()) - before) <= 5

    wait_until(is_quiet)
    assert not any(group.problem() for group in worker.groups)


def test_a_queue_that_is_stuck_on_a_lock_holds_up_no_other_queues_jobs_or_heartbeat(
    routed, start_worker, database
):
    stuck = routed("stuck", actor_name="stuck")(lambda: None)
    free = routed("free", actor_name="free")(lambda: None)
    worker = start_worker()
    wait_until(lambda: all(group.answered for group in worker.groups))
    waiting = "SELECT pid, query_start FROM pg_stat_activity WHERE wait_event = 'transactionid'"
    beaten = "SELECT heartbeat_at FROM dramatiq.worker WHERE queue_name = 'free'"

    def works_during_one_wait_for_the_lock():
        statement, last_beat = wait_until(lambda: database.query(waiting)), database.query(beaten)
        wait_for_state(database, free.send(), "done")
        wait_until(lambda: database.query(beaten) != last_beat)
        return database.query(waiting) == statement

    with database.connect() as holder:
        holder.query("BEGIN; SELECT FROM dramatiq.worker WHERE queue_name = 'stuck' FOR UPDATE")
        held_up = stuck.send()
        wait_until(works_during_one_wait_for_the_lock)
    wait_for_state(database, held_up, "done")


def test_a_worker_whose_role_has_one_connection_left_runs_every_queue_on_it(
    broker, routed, start_worker, database, limited_url
):
    for queue in MANY:
        actor = routed(queue, actor_name=queue)(lambda: None)
        broker.enqueue_many(actor.message() for _ in range(5))
    broker.database.close()
    broker.database.parameters = Database(url := limited_url(2)).parameters
    with Database(url).connect():
        worker = start_worker()
        wait_until(lambda: count_states(database) == {"done": 150})
        wait_for_heartbeats(database, 0.3)
        assert not any(group.problem() for group in worker.groups)
        worker.stop()
    assert database.query("SELECT DISTINCT ending FROM dramatiq.history") == [("done",)]


def test_an_idle_group_gives_back_a_job_whose_outcome_was_lost_in_a_failover(
    routed, start_worker, database, ran, monkeypatch
):
    # So that it is some other statement that meets the broken connection.
    monkeypatch.setattr(workers, "poll", lambda *args, **kwargs: {})
    job = routed(actor_name="job")(lambda: ran.append(None)).send()
    start_worker()
    wait_for_state(database, job, "done")
    wait_for_heartbeats(database, 0.2)
    database.query("""
        UPDATE dramatiq.queue SET state = 'consumed', claim = 1;
        SELECT pg_terminate_backend(unnest(sessions)) FROM dramatiq.worker
    """)
    wait_until(lambda: len(ran) == 2)


def test_healthz_fails_until_every_group_has_had_an_answer(app):
    write(app, queues=["other"]).database.query("""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not yet''; END';
        CREATE TRIGGER refuse BEFORE INSERT ON dramatiq.worker
        FOR EACH ROW WHEN (NEW.queue_name = 'other') EXECUTE FUNCTION refuse()
    """)
    worker = app.worker("--metrics-port", "0")
    assert worker.get("/healthz")[0] == 503
    wait_until(lambda: worker.get("/healthz") == (503, "other has not been able to claim yet\n"))
    app.database.query("DROP FUNCTION refuse CASCADE")
    wait_for_health(worker, 200, "ok")


def test_processes_that_could_not_all_connect_are_refused_before_any_starts(app, limited_url):
    write(app, queues=["b", "c", "d"])
    refused = app.run("worker", "--processes", "3", DATABASE_URL=limited_url(20))
    assert refused.returncode == 1
    assert "needs 24 connections, 2 for each of its 12 processes, and the role allows 20" in refused.stderr
    assert "Working on" not in refused.stderr


def test_a_queue_that_is_slow_to_poll_is_left_out_and_makes_trips_of_its_own(monkeypatch):
    asked, trips = [], []
    monkeypatch.setattr(workers, "poll", lambda _, queues, horizon: asked.append(queues) or {"bloated": 0.5})
    members = [
        SimpleNamespace(
            queue=queue,
            membership=SimpleNamespace(epoch=1),
            note_idle=list,
            request_trip=lambda queue=queue: trips.append(queue),
        )
        for queue in ("bloated", "idle")
    ]
    poller = Poller(timings(), lambda: members)
    for _ in range(2):
        poller.run(SimpleNamespace(session=1))
    assert (asked, trips) == ([{"bloated", "idle"}, {"idle"}], ["bloated", "bloated"])
