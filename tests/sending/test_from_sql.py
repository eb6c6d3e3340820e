"""`dramatiq.send`, and what an insert into the table does with our options."""

import json
from collections import Counter
from datetime import timedelta
from uuid import UUID, uuid4

import psycopg
import pytest

from mainline_jobs import DatabaseError, current_job
from mainline_jobs.testing import open_sandbox

MINUTE = timedelta(minutes=1)


@pytest.fixture
def jobs(broker, url, routed, ran):
    @routed(priority=3)
    def work(value, id: UUID | None = None, text: str = ""):
        ran.append((value, id, current_job().tenant))
        return value

    @routed("other", batch=(3, MINUTE))
    def track(ids: list[UUID]):
        ran.append(ids)

    with open_sandbox(broker, url) as sandbox:
        yield sandbox


@pytest.fixture
def send(database, jobs):
    return lambda arguments: database.query(f"SELECT dramatiq.send({arguments})::text")[0][0]


def test_a_job_is_routed_typed_and_has_its_options(broker, jobs, send, ran):
    id = uuid4()
    first = send(
        f"""'work', json_build_array(1), json_build_object('id', '{id}'::uuid), tenant => 'a',
        delay => '1 min', store_results => true, max_retries => 2, time_limit => '5 s'"""
    )
    send(f"'work', '[2]', queue => 'other', priority => -1, after => '{{{first}}}'")
    one, two = jobs.sent()
    assert (one.id, one.queue, one.priority, one.state, UUID(first).version) == (
        first,
        "work",
        3,
        "scheduled",
        7,
    )
    assert (one.options["max_retries"], one.options["time_limit"]) == (2, 5000)
    assert (two.queue, two.priority, two.state) == ("other", -1, "blocked")
    jobs.drain(ahead=2 * MINUTE)
    assert ran == [(1, id, "a"), (2, None, None)]
    assert broker.job(first).result == 1


def test_its_sends_merge_with_those_from_python(broker, jobs, send, ran):
    work, track, ids = broker.actors["work"], broker.actors["track"], [uuid4(), uuid4()]
    first = work.send_with_options(args=["once"], idempotency_key=7)
    assert send("""'work', '["twice"]', idempotency_key => '7'""") == first.message_id
    work.send_with_options(args=["early"], unique_key=7, debounce=MINUTE)
    send("""'work', '["late"]', unique_key => '7', debounce => '1 min'""")
    track.send(ids[:1])
    send(f"'track', json_build_array(json_build_array('{ids[1]}'))")
    jobs.drain("work", ahead=2 * MINUTE)
    jobs.drain()
    assert ran == [("once", None, None), ("late", None, None), ids]


def test_a_cost_is_taken_for_any_sort_of_rate_as_soon_as_it_is_published(broker, database, routed):
    broker.registry.add_limit("tokens", rate=(10, MINUTE))
    broker.registry.add_limit("slots", concurrency=10)
    rates = {"rate_limit": (10, MINUTE), "tenant_rate_limit": (10, MINUTE), "limit": "tokens"}
    for option, value in rates.items():
        routed(actor_name=option, **{option: value})(lambda: None)
    routed(actor_name="unrated", limit="slots")(lambda: None)
    database.retrying(broker.publish)
    for kind in rates:
        database.query("SELECT dramatiq.send(%s, cost => 2)", [kind])
    with pytest.raises(DatabaseError, match="has no rate"):
        database.query("SELECT dramatiq.send('unrated', cost => 2)")
    assert database.query("SELECT cost FROM dramatiq.queue") == [(2,)] * 3


@pytest.mark.parametrize("debounce", [None, MINUTE])
def test_sends_of_a_key_merge_only_within_a_tenant_however_they_are_made(
    broker, database, url, jobs, ran, debounce
):
    def messages(value):
        options = {"args": [value], "unique_key": "k", "debounce": debounce}
        return [broker.actors["work"].message_with_options(**options, tenant=one) for one in ("a", 7, None)]

    for message in messages("first"):
        broker.enqueue(message)
    broker.enqueue_many(messages("bulk"))
    with psycopg.connect(url) as connection, broker.using(connection):
        broker.enqueue_many(messages("transaction"))
    for tenant in "a", "7", None:
        sql = """SELECT dramatiq.send('work', '["last"]', tenant => %s, unique_key => 'k', debounce => %s)"""
        database.query(sql, [tenant, debounce])
    assert database.query("SELECT DISTINCT unique_key FROM dramatiq.job") == [("k",)]
    jobs.drain(ahead=2 * MINUTE)
    kept = "last" if debounce else "first"
    assert Counter(ran) == Counter((kept, None, tenant) for tenant in ("a", "7", None))


def test_no_key_can_be_spelt_so_that_it_merges_with_a_tenants(broker, database, jobs, ran):
    work = broker.actors["work"]
    work.send_with_options(args=["tenant's"], unique_key="k", tenant="a")
    [(stored,)] = database.query("SELECT unique_key FROM dramatiq.queue")
    for value in "crafted", "repeated":
        work.send_with_options(args=[value], unique_key=stored)
    assert database.query("SELECT unique_key FROM dramatiq.job WHERE tenant IS NULL") == [(stored,)]
    jobs.drain()
    assert sorted(value for value, *_ in ran) == ["crafted", "tenant's"]


def test_an_inserted_job_with_a_cost_is_kept_from_workers_that_know_no_costs(database, jobs):
    message = {"actor_name": "work", "args": [1], "kwargs": {}, "options": {"cost": 2}}
    sql = "INSERT INTO dramatiq.queue (message_id, queue_name, message) VALUES (%s, 'work', %s)"
    database.query(sql, (str(uuid4()), json.dumps(message)))
    assert database.query("SELECT cost, min_version FROM dramatiq.queue") == [(2, 3)]


def test_a_send_that_could_not_work_is_refused_with_the_reason(jobs, send):
    for arguments, reason in {
        "'wrok'": "no route",
        "NULL": "no route",
        "'work', queue => 'nowhere'": "not declared",
        "'work', '7'": "JSON array",
        "'work', NULL": "JSON array",
        "'work', '[]', '[]'": "JSON object",
        "'work', tenant => ''": "1 to 1000 bytes",
        "'work', unique_key => repeat('x', 1001)": "1 to 1000 bytes",
        "'work', delay => '1 s', run_at => now()": "Keep one",
        "'work', run_at => 'infinity'": "100 years",
        "'work', after => '{NULL}'": "no NULL",
        "'work', cost => 0": "at least 1",
        "'work', cost => 2": "has no rate",
        "'work', max_retries => -1": "negative",
        "'work', debounce => '1 s'": "needs a unique_key",
        "'work', unique_key => 'k', debounce_at_most => '1 s'": "above zero",
        "'work', unique_key => 'k', idempotency_key => 'k'": "a job of its own",
        "'track', '[1]'": "one argument is a list",
        "'track', '[[1, 2, 3, 4]]'": "3 items at most",
        "'track', '[[1]]', delay => '1 s'": "share a batch",
    }.items():
        with pytest.raises(DatabaseError, match=reason):
            send(arguments)
    assert jobs.sent() == []


def test_an_insert_honours_our_options_or_is_refused(database, jobs, ran):
    def insert(value, **options):
        id = str(uuid4())
        message = {"actor_name": "work", "args": [value], "kwargs": {}, "options": options}
        message |= {"queue_name": "work", "message_id": id, "message_timestamp": 1}
        database.query(
            "INSERT INTO dramatiq.queue (message_id, queue_name, message) VALUES (%s, 'work', %s)",
            (id, json.dumps(message)),
        )

    for n in range(2):
        insert(f"unique \0{n}", unique_key=7, tenant="a")
        insert(f"once {n}", idempotency_key="k", priority=0, tenant={"the app's": "own"})
    insert("another tenant's", unique_key=7, tenant="b")
    with pytest.raises(DatabaseError, match=r"cannot honour its option debounce. Call dramatiq.send"):
        insert(1, unique_key=7, debounce=1000)
    jobs.drain()
    assert ran == [("once 0", None, None), ("unique \x000", None, "a"), ("another tenant's", None, "b")]
