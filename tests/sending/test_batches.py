"""An actor that takes batches is called with the lists of many sends, joined."""

import asyncio
import json
import math
from dataclasses import dataclass
from datetime import date, timedelta

import dramatiq
import psycopg
import pytest

from mainline_jobs import DatabaseError, MessageError, OptionError, current_job, encoding, step
from mainline_jobs.routing import Queue
from mainline_jobs.store import workers
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import HandGroup, claim_now
from tests.support import count_states, wait_until

MINUTE = timedelta(minutes=1)


@dataclass
class Event:
    day: date


@pytest.fixture
def track(routed, ran):
    @routed(batch=(5, 10 * MINUTE), store_results=True)
    def track(items):
        ran.append(items)
        return len(items)

    return track


@pytest.fixture
def jobs(broker, url, track):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox


def test_a_batch_runs_when_it_is_full_or_its_oldest_item_is_due(broker, jobs, track, ran):
    first = track.send([1, 2])
    jobs.drain(ahead=6 * MINUTE)
    second = asyncio.run(track.asend(items=(3,)))
    jobs.drain(ahead=3 * MINUTE)
    assert ran == []
    jobs.drain(ahead=2 * MINUTE)
    assert ran == [[1, 2, 3]]
    assert broker.job(second).id == first.message_id
    assert first.get_result() == second.get_result() == 3

    broker.enqueue_many(track.message(items) for items in ([1, 2], [3, 4], [5, 6], [7, 8, 9], [0] * 5, [1]))
    jobs.drain()
    assert ran[1:] == [[1, 2, 3, 4], [5, 6, 7, 8, 9], [0] * 5]


def test_sends_share_a_batch_only_with_the_same_tenant_priority_and_key(jobs, track, ran):
    for n, options in enumerate(
        [{}, {"tenant": "a"}, {"tenant": "b"}, {"priority": 1}, {"concurrency_key": 1}] * 2
    ):
        track.send_with_options(args=[[n]], **options)
    assert [job.tenant for job in jobs.sent()] == [None, "a", "b", None, None]
    jobs.drain(ahead=11 * MINUTE)
    assert sorted(ran) == [[n, n + 5] for n in range(5)]


def test_a_batch_stays_within_the_limit_on_a_messages_size(jobs, track, ran):
    for letter in "abc":
        track.send([letter * 6 * 2**20])
    jobs.drain(ahead=11 * MINUTE)
    assert [[item[0] for item in items] for items in ran] == [["a", "b"], ["c"]]


def test_only_committed_sends_are_joined_each_once_and_as_they_were_sent(broker, url, jobs, track, ran):
    awkward = [{"z": 1e22, "a": "\0\ud800"}, math.inf]
    track.send(awkward[:1])
    repeated = track.send(awkward[1:])
    with psycopg.connect(url, options="-c lock_timeout=1") as connection:
        with broker.using(connection):
            track.send(["undone"])
            connection.rollback()
            track.send(["late"])
        assert len(jobs.sent()) == 1
        broker.enqueue(repeated)  # As after a lost reply.
        track.send([3])
        jobs.drain(ahead=11 * MINUTE)
    jobs.drain(ahead=11 * MINUTE)
    assert repr(ran) == repr([[*awkward, 3], ["late"]])


def test_a_retry_and_a_replay_get_the_same_items(jobs, routed, ran):
    @routed(batch=(5, MINUTE), min_backoff=MINUTE)
    def flaky(items):
        ran.append(list(items))
        step.sleep("rest", MINUTE)
        if items.pop() == 2 and current_job().attempt == 1:
            raise dramatiq.Retry

    flaky.send([1])
    routed(actor_name="then")(lambda: ran.append("then")).send_with_options(after=[flaky.send([2])])
    jobs.drain(ahead=1.5 * MINUTE)
    flaky.send([3])
    jobs.drain("flaky", ahead=10 * MINUTE)
    jobs.drain()
    assert [items for items in ran if items != [3]] == [[1, 2]] * 3 + ["then"]


def test_items_that_do_not_fit_the_annotation_fail_alone(broker, jobs, routed, ran):
    @routed(batch=(5, MINUTE), max_retries=0)
    def typed(events: list[Event]):
        ran.append((current_job().tenant, events))

    one, two = Event(date(2030, 1, 1)), Event(date(2030, 1, 2))
    for items in [{"day": "never"}], [one], [{"day": "2030-01-02"}, 7]:
        typed.send_with_options(args=[items], tenant="a")
    runs = jobs.drain(ahead=2 * MINUTE, raise_errors=False)
    assert ran == [("a", [one, two])]
    assert {(job.state, job.tenant, len(job.args[0])) for job in jobs.sent()} == {
        ("done", "a", 2),
        ("dead", "a", 2),
    }
    assert [type(run.error) for run in runs if run.error] == [MessageError]


def test_a_batch_costs_what_its_sends_do_and_no_more_than_could_start(broker, url, routed, ran):
    broker.registry.add_limit("tokens", rate=(100, MINUTE))
    embed = routed(batch=(5, MINUTE), limit="tokens", actor_name="embed")(lambda items: ran.append(items))
    with open_sandbox(broker, url) as jobs:
        for n in range(4):
            embed.send_with_options(args=[[n]], cost=40)
        with pytest.raises(OptionError, match="could never start"):
            embed.send_with_options(args=[[4]], cost=101)
        with pytest.raises(DatabaseError, match="could never fit"):
            broker.database.query("SELECT dramatiq.send('embed', '[[4]]', cost => 101)")
        jobs.drain(ahead=0.9 * MINUTE)
        assert ran == [[0, 1]]
        jobs.drain(ahead=MINUTE)
    assert ran == [[0, 1], [2, 3]]


def test_a_batch_goes_on_filling_while_it_waits_for_its_concurrency_key(database, routed):
    tally = routed(batch=(5, timedelta(0)), actor_name="tally")(lambda items: None)
    for pair in [1, 2], [3, 4], [5, 6]:
        for n in pair:
            tally.send_with_options(args=[[n]], concurrency_key="one at a time")
        claim_now(database, Queue("work", 2), ["tally"], 2)
    assert database.query("SELECT state::text, items FROM dramatiq.queue ORDER BY sent_at") == [
        ("consumed", 2),
        ("queued", 4),
    ]


@pytest.mark.parametrize(("locked", "wait"), [(1, timedelta(milliseconds=5)), (3, timedelta(0))])
def test_items_with_a_concurrency_key_do_not_pass_a_send_that_another_worker_has_locked(
    broker, url, routed, locked, wait
):
    tally = routed(batch=(3, wait), actor_name="tally")(lambda items: None)
    sends = {n: tally.send_with_options(args=[[n]], concurrency_key="k") for n in range(1, 9)}
    broker.database.query("SELECT pg_sleep_until(max(run_at)) FROM dramatiq.queue")
    group, started = HandGroup(broker, "work"), []

    def run_what_can_start():
        while rows := group.claim(1):
            started.extend(encoding.decode(rows[0].message)["args"][0])
            group.finish()

    with psycopg.connect(url) as other:
        other.execute(
            "SELECT FROM dramatiq.queue WHERE message_id = %s FOR UPDATE", [sends[locked].message_id]
        )
        run_what_can_start()
    run_what_can_start()
    assert started == list(sends)


def test_a_moved_batch_takes_the_sends_of_its_new_queue_and_not_of_its_old(broker, url, track, ran):
    broker.registry.add_queue("other", budget=1)
    with open_sandbox(broker, url) as jobs:
        track.send_with_options(args=[[1, 2, 3]], queue="other")
        broker.control.move(track.send([4, 5]), to="other")
        track.send([6])
        jobs.drain()
        assert ran == [[1, 2, 3, 4, 5]]
        assert [job.queue for job in jobs.sent()] == ["other", "work"]


def test_an_operator_acts_on_the_whole_batch_by_any_of_its_ids(broker, jobs, track, ran):
    track.send([1])
    broker.control.cancel(cancelled := track.send([2]))
    track.send([3])
    broker.control.retry(track.send([4]))
    jobs.drain()
    broker.control.retry(cancelled)
    jobs.drain(ahead=11 * MINUTE)
    assert ran == [[3, 4], [1, 2]]


def test_a_batch_has_only_the_options_that_all_of_its_sends_share(broker, jobs, track):
    broker.actor_options |= {"request", "region"}
    for n in 1, 2:
        track.send_with_options(args=[[n]], request=n, region="eu")
    assert jobs.assert_sent(track, [1, 2]).options == {"region": "eu"}


def test_the_last_releases_workers_claim_no_send_to_a_batch(database, routed):
    tally = routed(batch=(5, timedelta(0)), actor_name="tally")(lambda items: None)
    tally.send([1])
    tally.send([2])
    me = workers.Identity("work")
    with database.connect() as connection:
        epoch = workers.enter(connection, me, epoch=0, budget=1, routes={})
        request = {"worker": me.id, "epoch": epoch, "queue": "work", "free": 1, "ahead": 0, "fair": True}
        request |= {"kinds": ["tally"], "priorities": [0], "tenants": [""], "heads": [0], "quotas": [1]}
        sql = "SELECT count(id) FROM dramatiq.trip(%s, '{}', '{}', '{}', '{}', NULL)"
        claimed = [connection.query(sql, [json.dumps(request | {"version": n})]) for n in (None, 3)]
    assert claimed == [[(0,)], [(1,)]]


def test_a_worker_joins_a_backlog_into_full_batches_in_order(
    broker, database, routed, ran, start_either_worker
):
    tally = routed(budget=1, batch=(100, timedelta(0)), actor_name="tally")(lambda items: ran.append(items))
    broker.enqueue_many(tally.message([n]) for n in range(1250))
    start_either_worker()
    wait_until(lambda: count_states(database).keys() == {"done"})
    assert ran == [list(range(n, min(n + 100, 1250))) for n in range(0, 1250, 100)]


def test_a_send_that_cannot_share_a_job_is_refused(unconnected):
    track = unconnected(lambda items: None, batch=(2, MINUTE))
    for options in (
        {"delay": 5},
        {"unique_key": 1},
        {"idempotency_key": 1},
        {"max_retries": 1},
        {"after": track.message([])},
    ):
        with pytest.raises(OptionError, match=f"cannot have {next(iter(options))}"):
            track.send_with_options(args=[[1]], **options)
    with pytest.raises(OptionError, match="pipeline after it"):
        (track.message([1]) | track.message()).run()
    with pytest.raises(MessageError, match=r"send\(\[item\]\)"):
        track.send("item")
    with pytest.raises(MessageError, match="several lists"):
        track.send([1, 2, 3])


def takes_text(text: str): ...


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lambda items: None, {"batch": 500}, "the most items"),
        (lambda items: None, {"batch": (0, MINUTE)}, "the most items"),
        (lambda items, more: None, {}, "one parameter"),
        (takes_text, {}, "which is a list"),
        (lambda items=(): None, {"every": MINUTE}, "a tick has no items"),
        (lambda items: None, {"max_age": MINUTE}, "would expire"),
    ],
)
def test_an_actor_that_cannot_take_batches_is_refused(unconnected, fn, options, reason):
    with pytest.raises(OptionError, match=reason):
        unconnected(fn, **{"batch": (5, MINUTE)} | options)
