import asyncio
import threading
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate

import psycopg
import pytest

from mainline_jobs import OptionError, Registry, RoutingError
from mainline_jobs.insight.jobs import find_job, why_job
from mainline_jobs.insight.status import read_status, why_queue
from mainline_jobs.store import claims, workers
from mainline_jobs.testing import open_sandbox
from tests.store.claiming import HandGroup, claim_now
from tests.support import count_states, state_of, wait_for_state, wait_until

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


@pytest.fixture
def share(broker, routed):
    """Declare the limit "api", and kinds that share it, each in a queue of its own name."""

    def share(*kinds, fn=lambda *args: None, **limit):
        broker.registry.add_limit("api", **limit)
        return [routed(kind, budget=3, actor_name=kind, limit="api")(fn) for kind in kinds]

    return share


def let_pass(database, seconds):
    """For the starts that have been counted. Whoever waits is due to ask again."""
    database.query(
        """
        UPDATE dramatiq.rate_start SET started_at = started_at - make_interval(secs => %s);
        UPDATE dramatiq.limit_state SET line = coalesce(
            (SELECT jsonb_object_agg(key, value || '{"wait": 0, "patience": 60}') FROM jsonb_each(line)), '{}'
        )
        """,
        [seconds],
    )


def test_kinds_in_two_queues_keep_to_one_rate_and_one_concurrency_across_workers(
    broker, database, share, start_worker
):
    changes = []

    def work():
        changes.append(1)
        time.sleep(0.01)
        changes.append(-1)

    kinds = share("a", "b", fn=work, rate=(60, timedelta(seconds=0.3)), concurrency=2)
    # The claims' own times: a finished job's started_at is its thread's, which load can delay.
    database.query("""
        CREATE TABLE start (at timestamptz, cost integer);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO start VALUES (NEW.started_at, NEW.cost); RETURN NULL; END';
        CREATE TRIGGER note AFTER UPDATE ON dramatiq.queue
        FOR EACH ROW WHEN (NEW.state = 'consumed') EXECUTE FUNCTION note()
    """)
    broker.enqueue_many(kinds[n % 2].message_with_options(cost=1 + n % 9) for n in range(45))
    start_worker(), start_worker()
    wait_until(lambda: count_states(database) == {"done": 45})
    [(fullest,)] = database.query("""
        SELECT sum(cost) OVER (ORDER BY at RANGE '0.3 s' PRECEDING) FROM start ORDER BY 1 DESC LIMIT 1
    """)
    assert fullest <= 60
    assert max(accumulate(changes)) <= 2


def test_a_rate_is_used_to_its_last_unit_and_frees_as_starts_leave_the_window(broker, database, share):
    [a] = share("a", rate=(10, MINUTE))
    group = HandGroup(broker, "a")
    a.send_with_options(cost=4)
    assert len(group.claim()) == 1
    let_pass(database, 30)
    for cost in (5, None, 4, 1):
        a.send_with_options(cost=cost)
    assert len(group.claim()) == 2
    let_pass(database, 30.5)
    assert group.claim() == []  # A start counts for a little longer than the period.
    let_pass(database, 1)
    assert len(group.claim()) == 1


def test_cheap_jobs_of_another_queue_leave_room_for_a_costly_one(broker, database, share):
    cheap, costly = share("cheap", "costly", rate=(10, MINUTE))
    cheap_group, costly_group = HandGroup(broker, "cheap"), HandGroup(broker, "costly")
    broker.enqueue_many(cheap.message() for _ in range(100))
    for _ in range(10):
        assert cheap_group.claim(1)
        let_pass(database, 6)
    waiting = costly.send_with_options(cost=8)
    started = []
    for _ in range(12):
        started += [row.kind for row in costly_group.claim()]
        let_pass(database, 6)
        started += [row.kind for row in cheap_group.claim()]  # It always asks first for new room.
    assert state_of(database, waiting) == "running"
    assert started.index("costly") <= 2
    assert started[-1] == "cheap"


def test_a_tenants_cheap_jobs_do_not_keep_anothers_costly_one_waiting(broker, database, share):
    [a] = share("a", rate=(10, MINUTE))
    group = HandGroup(broker, "a")
    broker.enqueue_many(a.message_with_options(tenant=n % 3) for n in range(100))
    for _ in range(10):
        assert group.claim(1)
        let_pass(database, 6)
    waiting = a.send_with_options(tenant="big", cost=8)
    for _ in range(12):
        group.finish()
        group.claim()
        let_pass(database, 6)
    assert state_of(database, waiting) in ("running", "done")


def test_kinds_take_turns_at_a_concurrency_although_one_always_asks_first(broker, database, share):
    kinds = share("a", "b", "c", concurrency=1)
    groups = [HandGroup(broker, kind.actor_name) for kind in kinds]
    broker.enqueue_many(kind.message() for kind in kinds for _ in range(5))
    started = []
    for _ in range(7):
        started += [row.kind for group in groups for row in group.claim()]
        for group in groups:
            group.finish()
        let_pass(database, 0)
    assert "".join(started[:4]) == "aabc"
    assert {kind: started.count(kind) for kind in "bc"} == {"b": 2, "c": 2}


def test_two_kinds_that_start_in_one_claim_both_count_against_a_concurrency(broker, routed):
    broker.registry.add_limit("api", concurrency=4)
    kinds = [routed(actor_name=kind, limit="api")(print) for kind in "ab"]
    broker.enqueue_many(kind.message() for kind in kinds for _ in range(5))
    first, second = HandGroup(broker, "work"), HandGroup(broker, "work")
    assert sorted(row.kind for row in first.claim(4)) == ["a", "a", "b", "b"]
    assert second.claim() == []


def test_room_is_not_kept_for_a_job_that_has_been_cancelled(broker, database, share, start_worker):
    cheap, costly = share("cheap", "costly", rate=(10, HOUR))
    start_worker()
    wait_for_state(database, cheap.send(), "done")
    waiting = costly.send_with_options(cost=10)
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.limit_state WHERE line ? 'costly costly'"))
    behind = cheap.send()
    assert "costly has its turn first" in why_job(database, find_job(database, behind)).text
    broker.control.cancel(waiting)
    wait_for_state(database, behind, "done")


SETBACKS = {
    "cancelled": lambda control, job: control.cancel(job),
    "discarded": lambda control, job: control.discard(job),
    "moved": lambda control, job: control.move(job, to="elsewhere"),
    "paused by kind": lambda control, job: control.pause(kind="b"),
    "paused by queue": lambda control, job: control.pause(queue="b"),
    "paused by tenant": lambda control, job: control.pause(tenant="t"),
}


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": (1, MINUTE)}], ids=["concurrency", "rate"])
@pytest.mark.parametrize("setback", SETBACKS)
def test_room_is_kept_only_for_a_job_that_could_use_it(broker, database, share, routed, limit, setback):
    a, b = share("a", "b", **limit)
    routed("elsewhere", actor_name="other")(print)
    database.retrying(broker.publish)
    first, second = HandGroup(broker, "a"), HandGroup(broker, "b")
    a.send(), a.send()
    assert len(first.claim()) == 1
    waiting = b.send_with_options(tenant="t")
    first_turn = "SELECT waiter FROM dramatiq.line_of(E'\\x1fapi') ORDER BY since LIMIT 1"
    database.query("UPDATE dramatiq.limit_state SET line = '{}'")
    assert (second.claim(), database.query(first_turn)) == ([], [("b b",)])
    first.finish()
    let_pass(database, 62)
    assert first.claim() == []
    SETBACKS[setback](broker.control, waiting)
    let_pass(database, 0)
    assert len(first.claim()) == 1


@pytest.mark.parametrize("setback", ["cancelled", "discarded", "moved", "paused by tenant"])
def test_a_kind_keeps_its_turn_while_it_has_another_job(broker, database, share, routed, setback):
    a, b = share("a", "b", rate=(10, MINUTE))
    routed("elsewhere", actor_name="other")(print)
    database.retrying(broker.publish)
    cheap, costly = HandGroup(broker, "a"), HandGroup(broker, "b")
    a.send_with_options(cost=5)
    assert cheap.claim()
    refused = b.send_with_options(tenant="t", cost=8, priority=-1)
    b.send_with_options(tenant="u", cost=8)
    assert costly.claim() == []
    SETBACKS[setback](broker.control, refused)
    let_pass(database, 0)
    a.send()
    assert cheap.claim() == []
    let_pass(database, 62)
    assert [row.tenant for row in costly.claim()] == ["u"]


def test_a_job_does_not_keep_a_limits_room_from_the_earlier_job_of_its_key(broker, database, share, routed):
    [a] = share("a", concurrency=1)
    routed("elsewhere", actor_name="other")(print)
    database.retrying(broker.publish)
    home, elsewhere = HandGroup(broker, "a"), HandGroup(broker, "elsewhere")
    a.send()
    assert len(home.claim()) == 1
    earlier, later = (a.send_with_options(concurrency_key="k") for _ in range(2))
    broker.control.move(later, to="elsewhere")
    assert elsewhere.claim() == home.claim() == []
    home.finish()
    let_pass(database, 0)
    assert elsewhere.claim() == []  # It has the limit's turn, but not the key's.
    assert [row.id for row in home.claim()] == [earlier.message_id]


@pytest.mark.parametrize("had_a_job", [True, False])
def test_a_late_kinds_turn_is_kept_longer_only_if_it_had_a_job_meanwhile(broker, database, share, had_a_job):
    a, b = share("a", "b", concurrency=1)
    a.send()
    assert HandGroup(broker, "a").claim()
    group, refused = HandGroup(broker, "b"), b.send()
    assert group.claim() == []
    database.query("""
        UPDATE dramatiq.limit_state SET line = jsonb_set(line, '{b b, refused_at}', '0');
        UPDATE dramatiq.queue SET mtime = mtime - interval '1 hour' WHERE kind = 'b'
    """)
    if not had_a_job:
        broker.control.cancel(refused)
        b.send()
    assert group.claim() == []
    [(patience,)] = database.query("SELECT patience FROM dramatiq.line_of(E'\\x1fapi')")
    assert (patience == 60) == had_a_job


def test_a_job_that_a_deploy_has_made_too_costly_dies_with_its_callbacks_and_uses_none_of_the_rate(
    broker, database, routed, share, start_either_worker
):
    ran, heard = [], []
    [a] = share("a", fn=ran.append, rate=(50, MINUTE))
    routed(actor_name="failed")(lambda message, error: heard.append(error["type"]))
    routed(actor_name="exhausted")(lambda message, retries: heard.append("exhausted"))
    too_costly = a.send_with_options(args=[1], on_failure="failed", on_retry_exhausted="exhausted")
    behind = a.send_with_options(args=[2], cost=50)
    database.query("UPDATE dramatiq.queue SET cost = 80 WHERE message_id = %s", [too_costly.message_id])
    start_either_worker()
    wait_for_state(database, behind, "done")
    wait_until(lambda: sorted(heard) == ["CostTooHigh", "exhausted"])
    assert ran == [2]
    wait_for_state(database, too_costly, "dead")
    [(error,)] = database.query("SELECT error FROM dramatiq.history WHERE error IS NOT NULL")
    assert "its cost is 80, and its rate limit now allows 50" in error
    assert database.query("SELECT sum(cost) FROM dramatiq.rate_start") == [(50,)]

    database.query("UPDATE dramatiq.queue SET cost = 50 WHERE message_id = %s", [too_costly.message_id])
    let_pass(database, 62)
    broker.control.retry(too_costly)
    wait_for_state(database, too_costly, "done")


def test_a_job_that_only_one_of_two_deploys_allows_starts_in_an_empty_window(broker, database, share):
    [a] = share("a", rate=(100, MINUTE))
    database.query("INSERT INTO dramatiq.rate_rule VALUES ('a', false, 50, '1 min', 'api')")
    group = HandGroup(broker, "a")
    a.send(), a.send_with_options(cost=80)
    assert len(group.claim()) == 1
    let_pass(database, 62)
    assert len(group.claim()) == 1


def test_a_worker_that_does_not_declare_an_announced_limit_obeys_it(broker, database, share):
    [a] = share("a", concurrency=2)
    database.retrying(broker.publish)
    broker.enqueue_many(a.message() for _ in range(5))
    assert sum(map(len, claim_now(database, broker.registry.queues["a"], ["a"], free=5))) == 2


def test_a_cost_counts_against_a_kinds_own_rates_too(broker, url, routed, ran):
    work = routed(actor_name="work", rate_limit=(10, MINUTE), tenant_rate_limit=(6, HOUR))(ran.append)
    with open_sandbox(broker, url) as sandbox:
        for tenant, cost in (("s", 4), ("s", 4), ("t", 6), (None, 7)):
            work.send_with_options(args=[tenant], tenant=tenant, cost=cost)
        sandbox.drain()
        assert ran == ["s", "t"]
        sandbox.drain(ahead=MINUTE)
        assert ran == ["s", "t", None]
        sandbox.drain(ahead=HOUR)
        assert ran == ["s", "t", None, "s"]


@dataclass
class Prompt:
    id: uuid.UUID


def test_a_cost_is_kept_in_a_transaction_by_asend_and_with_typed_arguments(broker, url, share, ran):
    def ask(prompt: Prompt) -> None:
        ran.append(prompt)

    [a] = share("a", fn=ask, rate=(10, MINUTE))
    prompts = [Prompt(uuid.uuid4()) for _ in range(3)]
    with open_sandbox(broker, url) as sandbox:
        with psycopg.connect(url) as connection, broker.using(connection):
            a.send_with_options(args=[prompts[0]], cost=6)
        asyncio.run(a.asend_with_options(args=[prompts[1]], cost=6))
        a.send_with_options(args=[prompts[2]], cost=6)
        sandbox.drain()
        for count in (1, 2, 3):
            assert ran == prompts[:count]
            sandbox.drain(ahead=MINUTE)


def test_why_and_status_name_the_limit_and_its_use(broker, database, share, start_worker):
    finish = threading.Event()
    a, b = share("a", "b", fn=lambda: finish.wait(30), rate=(100, HOUR), concurrency=5)
    start_worker()
    wait_for_state(database, a.send_with_options(cost=70), "running")
    waiting = b.send_with_options(cost=40)
    use = "the limit api, of a and b, has used 70 of 100 in 60 min and has 1 of 5 jobs running"
    wait_until(lambda: why_queue(database, "b").reason == "shared_limit")
    assert use in why_queue(database, "b").text
    assert f"{use}, and this job costs 40" in why_job(database, find_job(database, waiting)).text
    [limit] = read_status(database).limits
    assert (limit.used, limit.running, limit.ready, limit.text) == (70, 1, 1, use)
    broker.control.pause(limit="api", until=HOUR)
    why = why_job(database, find_job(database, waiting))
    assert "limit api is paused until" in why.text
    assert "resume --limit api" in why.fix
    assert "limit api is paused until" in why_queue(database, "b").text
    finish.set()


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({}, "Give a rate, a concurrency or both"),
        ({"rate": 100}, "a count and a period"),
        ({"rate": (100, 60)}, "a count and a period"),
        ({"concurrency": 0}, "at least 1"),
        ({"concurrency": True}, "at least 1"),
        ({"name": "", "concurrency": 1}, "printable characters"),
        ({"name": "taken", "concurrency": 1}, "declared twice"),
    ],
)
def test_a_senseless_limit_is_refused_where_it_is_declared(arguments, fix):
    registry = Registry()
    registry.add_limit("taken", concurrency=1)
    with pytest.raises(RoutingError, match=fix) as caught:
        registry.add_limit(**{"name": "api"} | arguments)
    assert "test_named_limits.py" in str(caught.value)


def test_the_last_releases_workers_leave_a_job_with_a_cost(broker, database, share):
    [a] = share("a", rate=(10, MINUTE))
    a.send_with_options(cost=2)
    me = workers.Identity("a")
    with database.connect() as connection:
        epoch = workers.enter(connection, me, epoch=0, budget=1, routes={})
        lane = {"kinds": ["a"], "priorities": [0], "tenants": [""], "heads": [0.0], "quotas": [1]}
        request = claims.Request(me.id, epoch, "a", free=1, **lane)
        assert [len(claims.trip(connection, request._replace(version=n))[0]) for n in (None, 3)] == [0, 1]


def test_what_could_never_work_is_refused_with_the_reason(broker, database, routed, share):
    [rated] = share("rated", rate=(100, MINUTE))
    broker.registry.add_limit("pool", concurrency=2)
    broker.registry.add_limit("unused", concurrency=2)
    pooled, plain = routed(actor_name="pooled", limit="pool")(print), routed(actor_name="plain")(print)
    misspelt = routed(actor_name="misspelt", limit="apy")(print)
    for kind, options, reason in [
        (rated, {"cost": 101}, "could never start, since the limit 'api' allows 100 in 60 s"),
        (pooled, {"cost": 2}, "has no rate"),
        (plain, {"cost": 2}, "has no rate"),
        (plain, {"limit": "api"}, "an option of the actor"),
    ]:
        with pytest.raises(OptionError, match=reason):
            kind.send_with_options(**options)
    with pytest.raises(OptionError, match="could never start"):
        (plain.message() | rated.message_with_options(cost=101)).run()
    with pytest.raises(RoutingError, match="Did you mean 'api'"):
        misspelt.send_with_options(cost=1)
    with pytest.raises(OptionError, match="one named limit"):
        routed(actor_name="two", limit=["api", "pool"])(print)
    with pytest.raises(RoutingError, match=r"(?s)limit='apy', which is not declared.*'unused'.*has no actor"):
        broker.registry.check(broker)
    with pytest.raises(RoutingError, match="Did you mean 'api'"):
        broker.control.pause(limit="apy")
    assert count_states(database) == {}


def test_a_batch_counts_for_the_cost_of_all_of_its_sends(broker, url, routed, ran):
    broker.registry.add_limit("api", rate=(10, HOUR))
    track = routed(actor_name="track", limit="api", batch=(100, MINUTE))(lambda items: ran.append(items))
    with open_sandbox(broker, url) as sandbox:
        for item in range(5):
            with psycopg.connect(url) as connection, broker.using(connection):
                track.send_with_options(args=[[item]], cost=3)
        sandbox.drain(ahead=2 * MINUTE)
        assert ran == [[0, 1, 2]]
        sandbox.drain(ahead=HOUR)
        assert ran == [[0, 1, 2], [3, 4]]
