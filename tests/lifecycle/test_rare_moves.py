"""Promises that the model checks too, but that the few seeds in `make test` seldom get to."""

import uuid

import psycopg2
import pytest

from mainline_jobs.model import NewJob, Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, sandbox, workers
from tests.store.claiming import Claimer, claim_one
from tests.support import count_states, state_of


class Group:
    def __init__(self, connection, queue="work"):
        self.connection, self._me = connection, workers.Identity(queue)
        self._epoch = workers.enter(connection, self._me, epoch=0, budget=2, routes={})

    def claim(self):
        return claim_one(self.connection, self._me, self._epoch, "work")

    def claim_all(self):
        trips = Claimer(Queue(self._me.queue, 2), ["work"]).trips(
            self.connection, self._me.id, self._epoch, 2
        )
        return {row.id: report["claim"] for rows, _, report in trips for row in rows}

    def report(self, *outcomes):
        """Returns the ids of those that were dropped."""
        request = claims.Request(self._me.id, self._epoch, self._me.queue)
        return claims.trip(self.connection, request, outcomes)[1]["dropped"]


@pytest.fixture
def work(routed, broker):
    broker.registry.add_queue("other", budget=1)
    return routed(actor_name="work")(lambda: None)


@pytest.fixture
def group(database):
    with database.connect() as connection:
        yield Group(connection)


@pytest.mark.parametrize("followed", [False, True])
def test_a_late_outcome_neither_ends_a_job_that_runs_again_nor_sends_anything(
    work, group, database, followed
):
    id, first = work.send().message_id, group.claim()
    group.report(Outcome(id, first, "interrupted"))
    group.claim()
    followers = [NewJob(str(uuid.uuid4()), "work", "work", 0, "{}")] * followed
    assert group.report(Outcome(id, first, "done", followers=followers)) == [id]
    assert count_states(database) == {"running": 1}


@pytest.mark.parametrize("ending", ["retry", "snoozed", "interrupted", "returned", "crashed"])
def test_only_a_failure_uses_an_attempt(work, group, broker, ending):
    message = work.send()
    group.report(Outcome(message.message_id, group.claim(), ending))
    assert broker.job(message).attempt == 1 + (ending == "retry")


def test_a_signal_that_a_send_has_had_for_a_while_goes_with_it_when_it_is_folded(work, group, broker, url):
    with psycopg2.connect(url) as slow, broker.using(slow):
        older = work.send_with_options(unique_key="k")
        with psycopg2.connect(url) as quick, broker.using(quick):
            newer = work.send_with_options(unique_key="k")
            broker.signal(newer, "go")
        group.report()
    group.report()
    assert broker.job(newer).id == older.message_id
    assert broker.database.query("SELECT job::text FROM dramatiq.signal") == [(older.message_id,)]


def test_a_child_that_is_looked_at_while_its_parents_outcome_commits_goes_on(work, group, database):
    parent, claim = work.send(), group.claim()
    group.connection.query("BEGIN")
    group.report(Outcome(parent.message_id, claim, "done"))
    child = work.send_with_options(after=[parent], queue="other")
    with database.connect() as connection:
        Group(connection, "other").report()
        group.connection.query("COMMIT")
        sandbox.release(connection, ["other"])
    assert state_of(database, child) == "ready"


def test_a_child_that_is_moved_before_its_queue_has_heard_of_its_parent_goes_on(
    work, group, broker, database
):
    parent = work.send()
    child = work.send_with_options(after=[parent], queue="other")
    sandbox.release(group.connection, ["other"])
    group.report(Outcome(parent.message_id, group.claim(), "done"))
    broker.control.move(child, to="work")
    group.report()
    assert state_of(database, child) == "ready"


def test_a_key_that_passes_to_a_paused_tenant_is_offered_to_the_others(work, group, broker):
    first, _, last = (work.send_with_options(concurrency_key="k", tenant=tenant) for tenant in "aab")
    broker.control.pause(tenant="b")
    claim = group.claim()
    broker.control.resume(tenant="b")
    assert group.claim_all() == {}
    broker.control.pause(tenant="a")
    group.report(Outcome(first.message_id, claim, "done"))
    sandbox.release(group.connection, ["work"])
    assert list(group.claim_all()) == [last.message_id]
