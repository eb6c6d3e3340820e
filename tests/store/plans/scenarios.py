"""Everything that senders, workers and operators do, each to a few jobs. None leaves a job ready."""

import time
import uuid
from datetime import timedelta

import dramatiq

from mainline_jobs.model import Outcome
from mainline_jobs.store import catalog, claims, rewinding, steps, workers
from mainline_jobs.store.control import change_with_lock_retries
from mainline_jobs.worker.upkeep.duties import PRUNE_BATCH
from mainline_jobs.worker.upkeep.scheduler import Scheduler
from tests.store.plans.still_app import HOUR
from tests.support import wait_until

SCENARIOS = {}
NO_TIME = timedelta(0)


def scenario(play):
    SCENARIOS[play.__name__] = play
    return play


def send(actor, **options):
    return actor.send_with_options(**options)


def ended(claimed, ending):
    return [Outcome(claim.row.id, claim.number, ending) for claim in claimed]


# The first few write no job, so that their statements are planned while the table has no pages.


@scenario
def heartbeats(app):
    assert not app.beat("work")["cancelled"]
    assert app.beat("ticking")["next_ticks"]
    me, _ = app.groups["work"]
    app.alone("heartbeat of version 2").query(
        "SELECT dramatiq.heartbeat(%s, 'work', NULL, 50, 0, false)", [me.id]
    )


@scenario
def looking_for_what_is_not_there(app):
    for sql in (
        "SELECT FROM dramatiq.job_with_key('plain', 'unused')",
        "SELECT dramatiq.tick_has_run(gen_random_uuid())",
        "SELECT dramatiq.erase_endings('nobody', ARRAY[gen_random_uuid()])",
    ):
        app.alone(sql).query(sql)


@scenario
def pausing_as_version_2_does(app):
    app.alone("version 2").query(
        "INSERT INTO dramatiq.paused VALUES ('tenant', 'old') ON CONFLICT DO NOTHING"
    )
    app.operate("resume", tenant="old")


@scenario
def summarising(app):
    """It summarises a time in which no job ran, since the work is in proportion to the jobs."""
    app.alone("summaries").query("""
        DELETE FROM dramatiq.summarised;
        INSERT INTO dramatiq.summarised
        VALUES (now(), date_trunc('second', now()) + '1 day', ARRAY[gen_random_uuid()]);
        SELECT dramatiq.summarise_until(date_trunc('second', now()) + '1 day 5 s');
        DELETE FROM dramatiq.summarised;
        SELECT dramatiq.prune_summaries(5000)
    """)


@scenario
def summarising_a_long_wait(app):
    app.alone("long waits").query("""
        INSERT INTO dramatiq.summarised VALUES (now(), date_trunc('second', now()) + '1 day', '{}');
        INSERT INTO dramatiq.removed_attempt (queue_name, kind, ready_at, started_at, ended_at, ending)
        VALUES ('work', 'plain', now(), now() + '1 day 1 s', now() + '1 day 2 s', 'done');
        SELECT dramatiq.summarise_until(date_trunc('second', now()) + '1 day 5 s');
        DELETE FROM dramatiq.summarised
    """)


@scenario
def sends(app):
    sent = app.plain.send()
    app.broker.enqueue_many([app.plain.message(), app.answers.message()])
    with app.own, app.broker.using(app.own):
        send(app.plain, tenant="one", priority=3)
    send(app.plain, delay=5)
    assert app.drain() == {"done": 5}
    assert app.broker.job(sent).state == "done"


@scenario
def repeated_sends(app):
    messages = [app.plain.message(), app.plain.message(), app.plain.message_with_options(tenant="one")]
    for _ in range(2):
        app.broker.enqueue(messages[0])
        app.broker.enqueue_many(messages[:2])
        app.broker.enqueue(messages[2])
        assert app.drain() == {"done": 3}


@scenario
def unique_sends(app):
    key = uuid.uuid4()
    send(app.plain, unique_key=key, delay=HOUR)
    send(app.plain, unique_key=key, priority=-1)
    with app.own, app.broker.using(app.own):
        app.broker.enqueue(duplicate := app.plain.message_with_options(unique_key=key))
    send(app.answers, after=[duplicate])
    app.store(ended(app.claim(), "returned"))
    assert app.drain() == {"done": 2}


@scenario
def other_merges(app):
    key = uuid.uuid4()
    for _ in range(2):
        send(app.plain, idempotency_key=key)
        send(app.plain, unique_key=key, debounce=[1, 10])
    with app.own, app.broker.using(app.own):
        send(app.plain, unique_key=key, debounce=[1, 10])
        app.broker.enqueue_many(app.batched.message([n]) for n in range(5))
    app.call(lambda connection: connection.query("SELECT dramatiq.send('plain')"))
    assert app.broker.find(app.plain, key)
    assert app.drain() == {"done": 5}


@scenario
def failures(app):
    app.fails.send()
    snoozing = app.snoozes.send()
    assert app.drain() == {"retry": 1, "dead": 1, "snoozed": 1}
    app.operate("discard", snoozing)


@scenario
def outcome_alone(app):
    (app.answers.message() | app.plain.message_with_options(concurrency_key="piped")).run()
    for _ in range(2):
        [outcome] = app.run(app.claim())
        assert not app.call(claims.end_alone, "work", outcome)


@scenario
def late_outcomes(app):
    """As after an outage. Their time has been summarised already."""
    app.connection.query("INSERT INTO dramatiq.summarised VALUES (now(), now(), '{}') /* not measured */")
    app.plain.send()
    [claim], long_ago = app.claim(), time.perf_counter() - 60
    assert app.store([Outcome(claim.row.id, claim.number, "done", long_ago, long_ago)]) == {"done": 1}
    app.connection.query("DELETE FROM dramatiq.summarised /* not measured */")


@scenario
def deep_lanes(app):
    """On the large table, it claims from the head of a long line."""
    for queue in ("deep", "in_order"):
        for actor, tenant in ((app.plain, None), (app.answers, None), (app.plain, "one")):
            send(actor, queue=queue, tenant=tenant)
        wanted = 3
        while wanted:
            wanted -= app.store(ended(app.claim(queue, wanted), "done"), queue)["done"]


@scenario
def keys(app):
    for priority in (0, 0, 1):
        send(app.plain, concurrency_key="key", priority=priority)
    last = send(app.plain, concurrency_key="key", tenant="one")
    send(app.plain, concurrency_key="key", queue="limited")
    holder = app.claim()
    assert not app.claim()
    app.operate("cancel", last)
    assert app.store(app.run(holder)) + app.drain() + app.drain("limited") + app.drain() == {"done": 4}


@scenario
def a_key_in_two_queues(app):
    for queue in ("limited", "work"):
        send(app.plain, concurrency_key="shared", queue=queue)
    assert not app.claim(wait=False)
    assert app.drain("limited") + app.drain() == {"done": 2}


@scenario
def children(app):
    parents = [app.plain.send(), app.plain.send()]
    send(app.plain, after=parents)
    running = app.claim()
    send(app.plain, after=parents, queue="limited")
    assert not app.claim("limited")
    group = dramatiq.group([app.plain.message(), app.plain.message()])
    group.add_completion_callback(app.plain.message())
    group.run()
    assert app.store(app.run(running)) + app.drain() + app.drain("limited") == {"done": 7}


@scenario
def limits(app):
    for tenant in ("one", "two"):
        send(app.rated, tenant=tenant)
    app.operate("pause", tenant="two")
    running = app.claim("limited")
    assert not app.claim("limited")
    app.operate("resume", tenant="two")
    assert app.drain("limited") + app.store(app.run(running), "limited") == {"done": 2}


@scenario
def named_limits(app):
    _, refused, _ = (send(app.takes_turns, cost=cost) for cost in (5, 6, 7))
    running = app.claim()
    assert not app.claim(wait=False)
    app.operate("discard", refused)
    app.store(app.run(running))
    assert wait_until(app.drain) == {"done": 1}
    too_costly = send(app.takes_turns)
    app.connection.query(
        "UPDATE dramatiq.queue SET cost = 2e9 WHERE message_id = %s", [too_costly.message_id]
    )
    assert app.drain() == {"dead": 1}
    app.operate("discard", too_costly)


@scenario
def own_limits_and_pause_ends(app):
    app.operate("set_tenant_limit", "work", "one", 1)
    for until in (timedelta(milliseconds=1), None):
        app.operate("pause", limit="shared", until=until)
    for kind in (app.plain, app.shares):
        send(kind, tenant="one")
    assert app.drain() == {"done": 1}
    app.operate("resume", limit="shared")
    assert app.drain() == {"done": 1}
    app.operate("set_tenant_limit", "work", "one", None)
    app.operate("pause", tenant="brief", until=timedelta(milliseconds=1))


@scenario
def stored_steps(app):
    app.runs_steps.send()
    assert app.drain() == {"done": 1}


@scenario
def a_step_that_is_stored_twice(app):
    """As after a lost reply."""
    app.plain.send()
    [claim] = app.claim()
    record = steps.StepRecord(claim.row.id, claim.number, "step", 1, 0.0, "7", 1, 2, "")
    assert [app.alone("steps").query(*steps.record_one(record)) for _ in range(2)] == [[(None,)], [("7",)]]
    app.store(ended([claim], "done"))


@scenario
def signals(app):
    waiting = app.waits.send()
    assert app.drain() == {"snoozed": 1}
    app.broker.signal(waiting, "approval")
    assert app.drain() == {"done": 1}


@scenario
def events(app):
    me, _ = app.groups["work"]
    app.waits_for_event.send(name := str(uuid.uuid4()))
    assert app.drain() == {"snoozed": 1}
    app.alone("events").query(*steps.set_event(name, "null", None, None))
    app.call(workers.rescue, me.id, judging=False, stale=HOUR, silent=HOUR)
    assert app.drain() == {"done": 1}


@scenario
def failed_steps(app):
    job = app.recovers.send()
    assert app.drain() == {"dead": 1}
    assert not rewinding.retry_from(
        app.alone("rewinding"), job.message_id, rewinding.StepName("fails", 1), None
    )
    assert app.drain() == {"dead": 1}


@scenario
def calls(app):
    app.calls.send("plain", "answers")
    app.calls.send("fails")
    assert app.drain() == {"snoozed": 2, "done": 3, "retry": 1, "dead": 2}


@scenario
def cancelled_calls(app):
    caller = app.calls.send("snoozes")
    app.drain()
    for action in ("cancel", "retry", "discard"):
        assert app.operate(action, caller) == 1
        app.drain()


@scenario
def schedules(app):
    """On the large table, many more are due."""
    me, _ = app.groups["ticking"]
    app.broker.schedules.set("routed", app.ticked.message(), every=HOUR)
    app.broker.schedules.set(
        "pinned", app.plain.message_with_options(queue="ticking"), every=HOUR, overlap=False
    )
    for _ in range(2):
        app.connection.query("""
            UPDATE dramatiq.schedule SET next_tick = next_tick - interval '1 hour' WHERE kind = 'hourly';
            UPDATE dramatiq.stored_schedule SET next_tick = next_tick - interval '1 hour'
            WHERE name IN ('routed', 'pinned') /* not measured */
        """)
        app.alone(Scheduler).borrow(Scheduler(me.id, app.broker.tick_job).run)
    assert app.drain("ticking")["done"]
    for name in ("routed", "pinned"):
        app.broker.schedules.remove(name)


@scenario
def polls(app):
    app.plain.send()
    assert "work" in app.call(workers.poll, ["work", "limited", "ticking"], HOUR)
    assert app.drain() == {"done": 1}


@scenario
def cancelling_a_running_job(app):
    job = app.plain.send()
    running = app.claim()
    app.operate("cancel", job)
    assert app.beat("work")["cancelled"] == [job.message_id]
    app.store(ended(running, "cancelled"))


@scenario
def rescues(app):
    me, _ = app.groups["work"]
    send(app.plain, concurrency_key="rescued")
    dead, _ = group = app.enter("work")
    assert app.claim(group=group)
    app.connection.query(
        "UPDATE dramatiq.worker SET heartbeat_at = now() - interval '1 day' WHERE id = %s", [dead.id]
    )
    assert app.call(workers.rescue, me.id, judging=True, stale=HOUR, silent=HOUR) == {dead.id: 1}
    assert app.drain() == {"done": 1}


@scenario
def lost_claims(app):
    app.plain.send()
    me, epoch = group = app.enter("work")
    assert app.claim(group=group)
    group = (
        me,
        app.call(
            workers.enter,
            me,
            epoch=epoch,
            budget=1,
            routes={},
            declaration=app.broker.declarations.current().digest,
        ),
    )
    assert app.claim(group=group)
    app.leave(me)
    assert app.drain() == {"done": 1}


@scenario
def upkeep(app):
    app.call(workers.tidy)
    app.call(catalog.route_strays)


@scenario
def a_worker_comes_and_goes(app):
    me, _ = app.enter("work")
    app.call(catalog.reconcile)
    app.leave(me)


@scenario
def gauges(app):
    assert app.call(workers.depths, ["limited"])["limited"].jobs["ready"] == 0


@scenario
def pruning(app):
    """On the large table, many more are old enough."""
    key = uuid.uuid4()
    for _ in range(2):
        send(app.plain, unique_key=key)
    app.operate("cancel", app.plain.send())
    app.calls.send("plain")
    app.drain()
    assert app.call(workers.prune, ["work"], NO_TIME, 2)


@scenario
def pruning_with_nothing_to_remove(app):
    assert not app.alone("idle pruning").borrow(
        lambda connection: workers.prune(connection, ["work"], timedelta(days=30), PRUNE_BATCH)
    )


@scenario
def pruning_beside_a_longer_retention(app):
    """The large table's done jobs are all in `work`, and are older than the other queues keep theirs."""
    app.connection.query("INSERT INTO dramatiq.retention VALUES ('work', '30 days', false, '30 days')")
    send(app.plain, queue="limited")
    assert app.drain("limited")
    app.call(workers.prune, ["work"], NO_TIME, 2)
    app.connection.query("DELETE FROM dramatiq.retention")


@scenario
def a_batch_of_an_erasure(app):
    """Finding a tenant's jobs reads the whole table, but holds no locks."""
    parent = send(app.plain, tenant="erased", concurrency_key="erased", unique_key=uuid.uuid4())
    child = send(app.plain, after=[parent])
    call = "dramatiq.erase_jobs('erased', %(ids)s::uuid[], NULL)"
    assert change_with_lock_retries(app.alone("erase"), call, {"ids": [parent.message_id]}) == 1
    # A look back steps over all dead rows. Other scenarios measure it, averaged with their trips that claim.
    assert not app.drain(look_back=False)
    assert app.operate("discard", child) == 1


@scenario
def late_sends_of_a_renamed_kind(app):
    """Workers go on looking for these after the rename, whose one search of the table is over."""
    for options in ({}, {"concurrency_key": "renamed"}, {"unique_key": uuid.uuid4()}):
        app.broker.enqueue(app.plain.message_with_options(queue="work", **options).copy(actor_name="was"))
    app.connection.query(
        "INSERT INTO dramatiq.kind_name VALUES ('was', 'plain', 1, false), ('plain', 'plain', 2, true)"
    )
    app.broker.enqueue(app.plain.message_with_options(queue="work").copy(actor_name="was"))
    assert app.call(catalog.rename_some) is False
    assert app.drain() == {"done": 4}
    app.connection.query("DELETE FROM dramatiq.kind_name")


@scenario
def operators(app):
    parent = send(app.plain, concurrency_key="operated", unique_key=uuid.uuid4())
    child = send(app.plain, after=[parent, unsent := app.plain.message()])
    assert app.operate("cancel", parent, child) == 2
    assert app.operate("retry", parent, child) == 2
    assert app.operate("move", parent, child, to="limited") == 2
    assert app.operate("discard", parent, unsent) == 2
    assert not app.drain("limited")
    assert app.operate("discard", child) == 1
    assert not app.drain()


@scenario
def a_full_batch_of_edges(app):
    """It comes last, since the tables are no longer small afterwards."""
    child = send(app.plain, after=[uuid.uuid4() for _ in range(500)])
    assert not app.claim()
    app.operate("discard", child)
