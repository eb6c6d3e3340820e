"""Each queue keeps its finished jobs for as long as it says, whichever worker prunes."""

import json
import uuid
from datetime import timedelta

import pytest

from mainline_jobs import NoSuchJob, Registry, RoutingError, step
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.plan import Changes, read_plan
from mainline_jobs.store import catalog, workers
from mainline_jobs.testing import open_sandbox
from tests.support import state_of

DAY = timedelta(days=1)
AGES = (2, 10, 40, 100)


def deploy(database, *, released=False, **queues):
    """Start a deploy with one worker, and return a function that stops it. Version 2 is the `released`."""
    registry, digest = Registry(), uuid.uuid4().hex
    for name, settings in queues.items():
        registry.add_queue(name, 1, **settings)
    body = json.loads(catalog.Declaration(registry, {}).body)
    for queue in body["queues"].values() if released else ():
        del queue["keep"], queue["keep_dead"]
    database.query(
        """
        INSERT INTO dramatiq.declaration VALUES (%(digest)s, %(body)s, now());
        INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, declaration)
        VALUES (%(digest)s, %(queue)s, 'host', 1, 1, '{}', %(digest)s);
        SELECT dramatiq.reconcile('[]')
        """,
        {"digest": digest, "body": json.dumps(body), "queue": next(iter(queues))},
    )
    stop = "DELETE FROM dramatiq.worker WHERE id = %s; SELECT dramatiq.reconcile('[]')"
    return lambda: database.query(stop, [digest])


def kept(database, queue):
    """The greatest age in days at which a done, a cancelled and a dead job outlast version 2's pruning."""
    database.query(
        """
        INSERT INTO dramatiq.queue (message_id, queue_name, state, cancelled, kind, message, mtime)
        SELECT gen_random_uuid(), %s, state::dramatiq.state, cancelled, 'old', '{}', now() - age * %s
        FROM unnest(%s) AS age,
            (VALUES ('done', false), ('rejected', true), ('rejected', false)) AS sort (state, cancelled)
        """,
        (queue, DAY, list(AGES)),
    )
    while database.query("SELECT dramatiq.prune('work', '7 days', 2)") == [(True,)]:
        pass
    sql = "SELECT state, max(now() - changed_at) FROM dramatiq.job WHERE queue = %s GROUP BY 1"
    oldest = {state: round(age / DAY) for state, age in database.query(sql, [queue])}
    return tuple(oldest.get(state) for state in ("done", "cancelled", "dead"))


def test_each_queue_keeps_its_own_length_and_dead_jobs_stay_by_default(database):
    deploy(database, work={}, brief={"keep": DAY}, long={"keep": 90 * DAY, "keep_dead": 30 * DAY})
    assert kept(database, "long") == (40, 40, 10)
    assert kept(database, "brief") == (None, None, 100)
    assert kept(database, "work") == (2, 2, 100)


def test_the_longest_setting_counts_while_deploys_disagree(database):
    stop = deploy(database, work={})
    deploy(database, work={"keep": DAY, "keep_dead": 5 * DAY})
    assert kept(database, "work") == (2, 2, 100)
    stop()
    assert kept(database, "work") == (None, None, 2)
    deploy(database, work={"keep": 50 * DAY, "keep_dead": 20 * DAY})
    assert kept(database, "work") == (40, 40, 10)


def test_a_rollback_to_the_last_release_shortens_nothing(database):
    deploy(database, released=True, work={})
    stop = deploy(database, work={"keep": 90 * DAY, "keep_dead": DAY})
    assert kept(database, "work") == (40, 40, 100)
    stop()
    assert kept(database, "work") == (40, 40, 100)


def test_a_setting_outlasts_its_queue_and_ends_when_a_deploy_drops_it(database):
    deploy(database, work={})
    deploy(database, ledger={"keep": 90 * DAY})()
    assert kept(database, "ledger") == (40, 40, 100)
    deploy(database, ledger={})
    assert kept(database, "ledger") == (2, 2, 100)


def age(database, days):
    """As if so many days had passed since every job ended, followed by a pruning."""
    database.query(
        "UPDATE dramatiq.queue SET mtime = mtime - %(span)s, result_ttl = result_ttl - %(span)s;"
        "UPDATE dramatiq.duplicate SET sent_at = sent_at - %(span)s",
        {"span": days * DAY},
    )
    with database.connect() as connection:
        workers.prune(connection, [], 7 * DAY, 100)


def test_what_depends_on_a_job_goes_by_its_queues_retention(broker, routed, database, url, ran):
    broker.registry.add_queue("brief", 1, keep=DAY, keep_dead=DAY)
    broker.registry.add_queue("long", 1, keep=30 * DAY)
    quick = routed("brief", actor_name="quick")(lambda: 7)
    stored = routed("brief", actor_name="stored", store_results=True, result_ttl=3 * DAY)(lambda: 8)
    dies = routed("brief", actor_name="dies", max_retries=0)(lambda: 1 / 0)
    lasting = routed("long", actor_name="lasting")(lambda name=None: name and ran.append(name))

    @routed("long")
    def caller():
        ran.append(step.call("both", [quick.message(), lasting.message()]))

    with open_sandbox(broker, url) as jobs:
        database.retrying(broker.publish)
        parent, result, awaited, forgotten = quick.send(), stored.send(), dies.send(), dies.send()
        child = lasting.send_with_options(args=["too soon"], after=[awaited])
        caller.send()
        jobs.drain(caller, quick, stored, dies, raise_errors=False)
        first, merged = lasting.send_with_options(unique_key=1), lasting.message_with_options(unique_key=1)
        broker.enqueue(merged)
        age(database, 2)
        assert [state_of(database, job) for job in (parent, forgotten, awaited, child)] == [
            *(None, None, "dead", "blocked")
        ]
        assert result.get_result() == 8

        lasting.send_with_options(args=["after"], after=[parent])
        jobs.drain()
        assert sorted(ran, key=str) == [[7, None], "after"]
        age(database, 20)
        assert broker.job(merged).id == first.message_id
        assert state_of(database, result) is None
        age(database, 11)
        with pytest.raises(NoSuchJob):
            broker.job(merged)
        assert database.query("SELECT count(*) FROM dramatiq.duplicate") == [(0,)]


def test_why_and_plan_say_what_a_queue_keeps(broker, routed, database, url):
    broker.registry.add_queue("brief", 1, keep=DAY, keep_dead=30 * DAY)
    old = routed(actor_name="old")(lambda: None)
    divide = routed("brief", actor_name="divide", max_retries=0)(lambda by: 1 / by)
    with open_sandbox(broker, url) as jobs:
        database.retrying(broker.publish)
        sent = [divide.send(0), divide.send(1), old.send()]
        jobs.drain(raise_errors=False)
    dead, done, plain = (why_job(database, find_job(database, one.message_id)).text for one in sent)
    assert dead.endswith("; brief keeps dead jobs for 30 days")
    assert done.endswith("; brief keeps done jobs for 1 day")
    assert "keeps" not in plain
    earlier = "UPDATE dramatiq.queue SET (run_at, sent_at) = (now() - %s, now() - %s) WHERE kind = 'old'"
    database.query(earlier, [2 * DAY] * 2)
    notes = read_plan(database, Changes()).notes
    assert "brief keeps only 24 h of history, so its earlier load is unknown." in notes


@pytest.mark.parametrize("setting", ["keep", "keep_dead"])
def test_a_retention_is_a_positive_timedelta_that_the_database_can_hold(setting):
    for value in (30, "30d", timedelta(0), timedelta.max):
        with pytest.raises(RoutingError, match=f"has {setting}=.*Give a positive timedelta"):
            Registry().add_queue("work", 1, **{setting: value})
