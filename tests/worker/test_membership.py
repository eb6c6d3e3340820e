"""A group in trouble stays alive to the others while it claims, and says what is wrong."""

import re
import threading
from datetime import timedelta

import pytest

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.insight.doctor import examine
from mainline_jobs.insight.status import read_status, why_queue
from mainline_jobs.store.reading import fleet
from tests.deploys import StillGroup
from tests.faults.support import timings
from tests.support import endings, wait_for_state, wait_until


def problems(database, check="claiming"):
    return " ".join(finding.problem for finding in examine(database).findings if finding.check == check)


def refuse_connections(monkeypatch, broker, thread):
    connect = broker.database.connect

    def refusing():
        if threading.current_thread().name.startswith(thread):
            raise DatabaseUnavailable("sorry, too many clients already")
        return connect()

    monkeypatch.setattr(broker.database, "connect", refusing)


def test_a_worker_with_no_connection_to_listen_on_is_not_taken_for_dead(
    broker, routed, start_worker, database, monkeypatch
):
    broker.timings = timings(stale=0.5, silent=1.5)
    finish = threading.Event()
    job = routed(actor_name="long")(lambda: finish.wait(30)).send()
    routed("other", actor_name="judge")(lambda: None)
    refuse_connections(monkeypatch, broker, "listener")
    start_worker("work"), start_worker("other")
    outlived = "SELECT bool_and(heartbeat_at > started_at + interval '2.5 s') FROM dramatiq.worker"
    wait_until(lambda: database.query(outlived)[0][0])
    finish.set()
    wait_for_state(database, job, "done")
    assert endings(database, job) == [("done", None)]
    assert re.search(
        "no connection to listen on, for .*work.*: DatabaseUnavailable: sorry", problems(database)
    )


@pytest.mark.parametrize(("table", "event"), [("worker", "INSERT"), ("queue", "UPDATE")])
def test_why_and_doctor_give_the_error_of_a_group_that_cannot_enter_or_claim(
    routed, start_worker, database, table, event
):
    job = routed(actor_name="job")(lambda: None).send()
    database.query(
        f"""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''audit is down''; END';
        CREATE TRIGGER refuse BEFORE {event} ON dramatiq.{table} FOR EACH ROW EXECUTE FUNCTION refuse()
        """
    )
    start_worker()
    wait_until(lambda: why_queue(database, "work").reason == "cannot_claim")
    assert "audit is down" in why_queue(database, "work").text
    assert "cannot claim for work: DatabaseError: the database refused: audit is down" in problems(database)
    assert not problems(database, "workers")
    assert read_status(database).queues[0].needs_attention

    database.query("DROP FUNCTION refuse CASCADE")
    wait_for_state(database, job, "done")
    wait_until(lambda: not fleet.troubles(database))


def test_a_worker_that_has_only_its_listening_connection_says_so_on_that(
    broker, routed, start_worker, database, monkeypatch
):
    routed(actor_name="job")(lambda: None)
    start_worker()
    sessions = "SELECT sessions[2] FROM dramatiq.worker WHERE cardinality(sessions) = 2"
    wait_until(lambda: database.query(sessions))
    refuse_connections(monkeypatch, broker, "connection")
    everyone_else = "SELECT pg_terminate_backend(unnest(sessions[2:])) FROM dramatiq.worker"
    wait_until(lambda: not database.query(everyone_else))
    wait_until(lambda: "too many clients" in why_queue(database, "work").text)


def test_a_workers_health_goes_by_its_own_timings(broker, routed, database):
    broker.timings = timings(stale=60, silent=600)
    routed(actor_name="job")(lambda: None)
    StillGroup(broker, "work").enter()

    def health(quiet):
        sql = "UPDATE dramatiq.worker SET sessions = NULL, heartbeat_at = now() - %s"
        database.query(sql, [timedelta(seconds=quiet)])
        return fleet.workers(database)[0].health

    assert [health(quiet) for quiet in (30, 300, 700)] == ["live", "silent", "gone"]
