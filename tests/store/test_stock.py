"""Upgrading a database that the real dramatiq-pg has been using, and its producers afterwards."""

import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import dramatiq
import psycopg2
import pytest
from dramatiq.results import ResultFailure
from dramatiq_pg import PostgresBroker, generate_init_sql

from mainline_jobs import SchemaError, current_job
from mainline_jobs.store import migrate
from tests.support import count_states, endings, job_row, state_of, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

STOCK_WORKER = """
import time, dramatiq, dramatiq_pg
broker = dramatiq_pg.PostgresBroker(url={parameters!r}, middleware=[dramatiq.middleware.Retries()])

@dramatiq.actor(broker=broker, store_results=True, min_backoff=7_200_000, max_backoff=7_200_000)
def work(how):
    if how == "abandoned":
        time.sleep(600)
    if how in ("retried", "rejected"):
        raise ValueError(how)
    return how

dramatiq.Worker(broker, worker_threads=4).start()
time.sleep(600)
"""


@pytest.fixture
def url(empty_url):
    """A database with dramatiq-pg's schema, and not yet ours."""
    connection = psycopg2.connect(empty_url)
    with connection:
        connection.cursor().execute(generate_init_sql())
    connection.close()
    return empty_url


@pytest.fixture
def producer(database):
    brokers = []

    def producer(**parameters):
        brokers.append(PostgresBroker(url=database.parameters | parameters, middleware=[]))
        return brokers[-1]

    yield producer
    for broker in brokers:
        broker.pool.closeall()


@pytest.fixture
def ran(routed):
    ran = []

    @routed("routed", store_results=True)
    def work(how):
        ran.append((how, current_job().attempt, current_job().queue))
        return how

    return ran


def send(stock, how, kind="work", queue="default", delay=None, **options):
    return stock.enqueue(dramatiq.Message(queue, kind, (how,), {}, options), delay=delay)


def test_an_upgrade_keeps_every_job_in_its_state(app, database, producer, ran, start_worker):
    stock = producer()
    jobs = {how: send(stock, how) for how in ("done", "retried", "abandoned")}
    jobs["rejected"] = send(stock, "rejected", max_retries=0)
    jobs["delayed"] = send(stock, "delayed", delay=3_600_000)
    old = app.start([sys.executable, "-c", STOCK_WORKER.format(parameters=database.parameters)])
    settled = "SELECT count(*) FROM dramatiq.queue WHERE state IN ('done', 'rejected') OR queue_name ~ 'DQ'"
    running = f"SELECT state::text FROM dramatiq.queue WHERE message_id = '{jobs['abandoned'].message_id}'"
    wait_until(lambda: database.query(settled) == [(4,)] and database.query(running) == [("consumed",)])
    with pytest.raises(SchemaError, match="dramatiq-pg workers are still holding jobs"):
        migrate(database)
    old.signal(signal.SIGKILL)
    locks = (
        "SELECT 1 FROM pg_locks, pg_database WHERE locktype = 'advisory' AND database = oid AND datname = %s"
    )
    wait_until(lambda: not database.query(locks, [database.parameters["dbname"]]))
    jobs["waiting"] = send(stock, "waiting")

    migrate(database)
    start_worker()

    wait_until(lambda: count_states(database) == {"done": 3, "dead": 1, "retrying": 1, "scheduled": 1})
    assert sorted(ran) == [("abandoned", 1, "routed"), ("waiting", 1, "routed")]
    due = job_row(database, jobs["delayed"])["run_at"].timestamp()
    assert due == pytest.approx(jobs["delayed"].options["eta"] / 1000, abs=0.002)
    assert jobs["done"].get_result() == stock.backend.get_result(jobs["done"]) == "done"
    with pytest.raises(ResultFailure):
        jobs["rejected"].get_result()
    sql = "SELECT id::text FROM dramatiq.job WHERE error_type = 'Rejected'"
    assert database.query(sql) == [(jobs["rejected"].message_id,)]
    assert "ValueError: rejected" in database.query("SELECT traceback FROM dramatiq.attempt")[0][0]

    ids = [jobs[how].message_id for how in ("retried", "rejected", "delayed")]
    database.query("SELECT dramatiq.retry(%s::uuid[])", [ids])
    wait_until(lambda: count_states(database) == {"done": 6})
    assert sorted(ran[2:]) == [("delayed", 1, "routed"), ("rejected", 2, "routed"), ("retried", 2, "routed")]


def test_a_stock_producer_goes_on_sending_and_reading_results(database, routed, producer, ran, start_worker):
    routed("other", actor_name="other")(lambda: None)
    stock = producer()
    before = send(stock, "before")
    migrate(database)
    between = send(stock, "between")
    start_worker()
    after = [
        send(stock, "after"),
        send(stock, "pinned", queue="other"),
        send(stock, "delayed", delay=300),
        send(stock, "nul \0"),
    ]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(stock.backend.get_result, after[2], block=True, timeout=30_000)
        wait_until(lambda: count_states(database) == {"done": 6})
        assert waiting.result() == "delayed"
    for message in (before, between, *after):
        assert stock.backend.get_result(message) == message.args[0]
    assert [how for how, _, queue in ran if queue != "routed"] == ["pinned"]
    assert len(ran) == 6


def test_unrouted_jobs_are_kept_and_reported_until_a_route_comes(
    database, routed, producer, ran, start_worker, caplog
):
    stock = producer()
    old = send(stock, "old", kind="forgotten")
    migrate(database)
    new = send(stock, "new", kind="forgotten")
    first = start_worker()
    assert "2 of 'forgotten'" in caplog.text
    wait_for_state(database, send(stock, "known"), "done")
    assert state_of(database, old) == state_of(database, new) == "blocked"
    first.stop()

    routed("routed", actor_name="forgotten")(lambda how: None)
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 3})


def test_a_stock_resend_or_result_leaves_a_running_job_alone(database, routed, producer, start_worker):
    stock = producer()
    migrate(database)

    @routed()
    def work(how):
        stock.enqueue(dramatiq.Message(**current_job().message.asdict()))

    start_worker()
    wait_for_state(database, message := send(stock, "once"), "done")
    stock.backend.store_result(message, "late", 60_000)
    assert endings(database, message) == [("done", None)]
    assert job_row(database, message)["kind"] == "work"
    assert stock.backend.get_result(message) == "late"


def test_a_producer_needs_no_rights_beyond_the_stock_table(database, producer, ran, start_worker):
    if not database.query("SELECT rolsuper FROM pg_roles WHERE rolname = current_user")[0][0]:
        pytest.skip("making a role and becoming it takes a superuser")
    role = f"producer_{uuid.uuid4().hex}"
    database.query(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA dramatiq TO {role}; "
        f"GRANT SELECT, INSERT, UPDATE ON dramatiq.queue TO {role}"
    )
    try:
        migrate(database)
        start_worker()
        wait_for_state(database, send(producer(options=f"-c role={role}"), "narrow"), "done")
    finally:
        database.query(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_stock_worker_left_running_cannot_take_a_waiting_job(database, producer):
    stock = producer()
    migrate(database)
    message = send(stock, "waiting")
    consumer = stock.consume("default")
    with pytest.raises(psycopg2.errors.CheckViolation, match="stop_the_dramatiq_pg_workers"):
        consumer.consume_one(message)
