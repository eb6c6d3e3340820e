import threading
import uuid
from collections import Counter
from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import OptionError, actor, current_job
from mainline_jobs.testing import open_sandbox
from tests.support import count_states, wait_for_state, wait_until

HOUR = timedelta(hours=1)


def running(database):
    sql = "SELECT kind, tenant FROM dramatiq.job WHERE state = 'running'"
    return Counter(database.query(sql))


@pytest.fixture
def gate():
    gate = threading.Semaphore(0)
    yield gate
    gate.release(10_000)


def test_a_tenant_is_a_string_an_integer_or_a_uuid_and_stays_in_the_options(broker, url, routed):
    seen = []
    work = routed(actor_name="work")(
        lambda: seen.append((current_job().tenant, current_job().message.options.get("tenant")))
    )
    id = uuid.uuid4()
    with open_sandbox(broker, url) as sandbox:
        for tenant in ("é\x1e'", 0, id, None):
            work.send_with_options(tenant=tenant)
        sandbox.drain()
    assert seen == [("é\x1e'", "é\x1e'"), ("0", 0), (str(id), str(id)), (None, None)]
    for tenant, fix in [("", "non-empty"), (True, "non-empty"), ({}, "non-empty"), ("é" * 501, "Use a hash")]:
        with pytest.raises(OptionError, match=fix):
            work.send_with_options(tenant=tenant)


@pytest.mark.dramatiq
def test_what_follows_from_a_job_inherits_its_tenant_unless_it_names_another(
    broker, database, routed, start_either_worker
):
    seen = {}

    @routed()
    def note(name, *_):
        seen[name if isinstance(name, str) else "callback"] = current_job().tenant

    @routed(on_success="note")
    def parent():
        note.send("sent")
        broker.enqueue_many([note.message("in bulk")])
        note.send_with_options(args=["another's"], tenant="other")
        note.send_with_options(args=["nobody's"], tenant=None)

    (parent.message_with_options(tenant="acme") | note.message("piped")).run()
    group = dramatiq.group([note.message_with_options(args=["member"], tenant="acme")])
    group.add_completion_callback(note.message("group's"))
    group.run()
    start_either_worker()
    wait_until(lambda: count_states(database) == {"done": 9})
    inherited = dict.fromkeys(["sent", "in bulk", "callback", "piped", "member", "group's"], "acme")
    assert seen == inherited | {"another's": "other", "nobody's": None}


def test_alone_a_tenant_gets_every_thread_and_gives_up_its_share_as_they_come_free(
    broker, database, routed, start_worker, gate
):
    work = routed(budget=8, actor_name="work")(lambda: gate.acquire() and None)
    finish = threading.Event()
    other = routed(actor_name="other")(lambda: finish.wait(60) and None)
    broker.enqueue_many(work.message_with_options(tenant="large") for _ in range(500))
    start_worker()
    wait_until(lambda: running(database) == {("work", "large"): 8})
    broker.enqueue_many(
        [other.message() for _ in range(9)] + [work.message_with_options(tenant="small") for _ in range(90)]
    )
    gate.release(8)
    wait_until(lambda: count_states(database).get("done") == 8 and running(database).total() == 8)
    assert running(database)["other", None] == 4
    assert running(database)["work", "small"] >= 2
    finish.set()


def test_a_tenant_limit_holds_across_kinds_and_workers_and_holds_up_nobody(
    broker, database, start_worker, gate
):
    broker.registry.add_queue("work", budget=4, tenant_limit=2)
    for kind in "ab":
        broker.registry.add_kind(kind, queue="work")
    a, b = (actor(lambda: gate.acquire() and None, actor_name=kind, broker=broker) for kind in "ab")
    broker.enqueue_many(one.message_with_options(tenant=n % 2) for n in range(200) for one in (a, b))
    broker.enqueue_many(a.message() for _ in range(5))
    database.query("""
        CREATE TABLE most (jobs bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO most
            SELECT count(*) FROM dramatiq.queue WHERE state = 'consumed' AND tenant = NEW.tenant;
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER UPDATE ON dramatiq.queue
        FOR EACH ROW WHEN (NEW.state = 'consumed') EXECUTE FUNCTION note()
    """)
    for _ in range(3):
        start_worker()
    by_tenant = lambda: Counter(tenant for _, tenant in running(database).elements())  # noqa: E731
    wait_until(lambda: by_tenant() == {"0": 2, "1": 2, None: 5}, what=by_tenant)
    gate.release(405)
    wait_until(lambda: count_states(database) == {"done": 405})
    assert database.query("SELECT max(jobs) FROM most") == [(2,)]


def test_a_tenant_rate_limit_counts_each_tenant_apart(broker, url, routed):
    seen = Counter()
    work = routed(actor_name="work", tenant_rate_limit=(2, HOUR))(lambda: seen.update([current_job().tenant]))
    with open_sandbox(broker, url) as sandbox:
        broker.enqueue_many(work.message_with_options(tenant=t) for t in ("a", "b", None) for _ in range(5))
        sandbox.drain()
        assert seen == {"a": 2, "b": 2, None: 5}
        sandbox.drain(ahead=1.5 * HOUR)
        assert seen == {"a": 4, "b": 4, None: 5}


def test_a_rate_limited_tenant_goes_on_when_its_time_comes(broker, database, routed, start_worker):
    work = routed(actor_name="work", tenant_rate_limit=(2, timedelta(seconds=0.2)))(lambda: None)
    broker.enqueue_many(work.message_with_options(tenant=n % 40) for n in range(200))
    start_worker(), start_worker()
    wait_until(lambda: count_states(database) == {"done": 200})
    [(least,)] = database.query("""
        SELECT min(gap) FROM (
            SELECT started_at - lag(started_at, 2) OVER (PARTITION BY kind ORDER BY number)
            FROM dramatiq.rate_start
        ) AS start (gap)
    """)
    assert least >= timedelta(seconds=0.2)


def test_a_crowd_of_paused_tenants_holds_up_nobody_and_each_goes_on_when_resumed(
    broker, database, routed, start_worker
):
    work = routed(actor_name="work")(lambda: None)
    database.query("INSERT INTO dramatiq.paused (scope, name) SELECT 'tenant', generate_series(1, 2000)")
    broker.enqueue_many(work.message_with_options(tenant=n) for n in range(1, 2001))
    before = work.send_with_options(tenant="999 before")
    start_worker()
    wait_for_state(database, before, "done")
    wait_for_state(database, work.send_with_options(tenant="999 after"), "done")
    broker.control.resume(tenant=998)
    wait_until(lambda: count_states(database) == {"done": 3, "ready": 1999})
