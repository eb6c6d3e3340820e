"""ORM jobs share a database that allows fewer connections than the worker has threads."""

import json
import signal
import uuid
from contextlib import ExitStack, closing, suppress
from math import inf

import psycopg
import psycopg2
import pytest

from mainline_jobs import Registry
from mainline_jobs.control import Control
from mainline_jobs.django import pool
from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Database, free_slots
from tests.django.test_worker import POOL, lines, migrate, send, wait_for
from tests.faults.support import changed_url, open_gate, pgbouncer
from tests.support import count_states, wait_until

PERSISTENT = "DATABASES['default']['CONN_MAX_AGE'] = 60"
JOBS = """
import asyncio, dramatiq
from mainline_jobs.django import broker

for number, budget in enumerate(BUDGETS):
    registry.add_queue(f"q{number}", budget=budget)
    registry.add_kind(f"only_{number}", queue=f"q{number}")
    actor(lambda: None, actor_name=f"only_{number}")
for kind in "holds", "aholds", "holds_and_sends", "session", "asession", "lent_session", "needs_a_thread":
    registry.add_kind(kind, queue="q0")

def wait_for_gate(name):
    while not os.path.exists(name):
        time.sleep(0.05)

@actor(max_retries=0)
def holds(text, gate="open"):
    Line.objects.create(text=text)
    wait_for_gate(gate)

@actor(max_retries=0)
async def aholds(text):
    await Line.objects.acreate(text=text)
    await sync_to_async(wait_for_gate)("open")

@actor(max_retries=0)
def holds_and_sends(text, gate):
    holds.fn(text, gate)
    broker.actors["only_1"].send()

def backend():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]

@actor(store_results=True)
def session():
    return backend()

@actor(store_results=True)
async def asession():
    return await sync_to_async(backend)()

@actor(store_results=True)
async def lent_session():
    return await asyncio.to_thread(backend)

@actor(max_retries=0)
async def needs_a_thread(text):
    await Line.objects.acreate(text=text)
    await sync_to_async(wait_for_gate)("open")
    await asyncio.get_running_loop().run_in_executor(None, int)  # As a DNS lookup does.

class Queries(dramatiq.Middleware):
    def after_process_message(self, broker, message, **outcome):
        backend()

if os.path.exists("with_middleware"):
    broker.add_middleware(Queries())
"""


@pytest.fixture
def limited(project, empty_url):
    """Sets the project up under a role with a limit on connections, and returns that role's database."""
    role = f"limited_{uuid.uuid4().hex}"

    def set_up(limit, budgets, *settings):
        migrate(project, *settings)
        project.database.query(f"CREATE ROLE {role} LOGIN PASSWORD '{role}' CONNECTION LIMIT {limit}")
        project.database.query(f"GRANT pg_read_all_data, pg_write_all_data TO {role}")
        database = Database(changed_url(empty_url, user=role, password=role))
        project.env["PROJECT_DATABASE"] = json.dumps(database.parameters)
        with (project.folder / "store" / "jobs.py").open("a") as file:
            file.write(f"BUDGETS = {budgets}{JOBS}")
        return database

    yield set_up
    project.database.query(f"DROP ROLE IF EXISTS {role}")


def orm_connections(project):
    sql = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = '' AND backend_type = 'client backend'
    """
    return project.database.query(sql)[0][0]


def can_connect(database):
    with suppress(DatabaseUnavailable), database.connect():
        return True
    return False


def unsuccessful_attempts(project):
    return project.database.query("SELECT ending, error_type FROM dramatiq.history WHERE ending <> 'done'")


@pytest.mark.parametrize("settings", ["", PERSISTENT], ids=["default", "persistent"])
def test_orm_jobs_wait_their_turn_beside_the_web_and_other_queues_and_then_let_go(project, limited, settings):
    web = limited(30, [40], settings)
    send(project, *(f"{'aholds' if n % 4 == 0 else 'holds'} {n}" for n in range(40)), queue="q0")
    worker = project.worker("q0", "quick")
    worker.wait_for_log("Jobs are waiting for connections to the database 'default'")
    assert count_states(project.database) == {"running": 40}
    assert 10 <= len(lines(project)) <= 20

    with web.connect(), web.connect():
        pass
    send(project, "write another")
    wait_for(project, running=40, done=1)

    open_gate(project)
    wait_for(project, done=41)
    assert unsuccessful_attempts(project) == []
    wait_until(lambda: orm_connections(project) == 0, timeout=20)  # Well within CONN_MAX_AGE.


def test_a_job_that_the_database_refuses_waits_and_can_be_cancelled_meanwhile(project, limited):
    web = limited(12, [3], POOL)
    worker = project.worker("q0")
    send(project, "session", queue="q0")
    wait_for(project, done=1)
    wait_until(lambda: orm_connections(project) == 0)
    with ExitStack() as others:
        with suppress(DatabaseUnavailable):
            while True:
                others.enter_context(web.connect())
        send(project, "session", "holds a", "aholds b", queue="q0")
        worker.wait_for_log("Jobs are waiting for connections")
        for kind in ("holds", "aholds"):
            Control(project.database, Registry()).cancel(kind=kind)
        wait_for(project, done=1, running=1, cancelled=2)
    wait_for(project, done=2, cancelled=2)


def test_to_thread_calls_that_wait_for_a_connection_keep_no_thread_from_the_jobs_that_hold_one(
    project, limited
):
    limited(15, [60])
    send(project, *(f"needs_a_thread {n}" for n in range(15)), queue="q0")
    project.worker("q0").wait_for_log("Jobs are waiting for connections")
    send(project, *["lent_session"] * 33, queue="q0")  # More than a queue has threads for on any machine.
    wait_for(project, running=48)
    open_gate(project)
    wait_for(project, done=48)


def test_no_thread_keeps_a_persistent_psycopg2_connection_from_the_next_job(project, limited):
    limited(30, [1], PERSISTENT, "import sys; sys.modules['psycopg'] = None")
    open_gate(project, "with_middleware")
    send(project, *["session", "asession", "lent_session"] * 2, queue="q0")
    project.worker("q0")
    wait_for(project, done=6)
    assert project.database.query("SELECT count(DISTINCT result::text) FROM dramatiq.job") == [(1,)]


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_a_connection_that_was_in_use_just_now_needs_no_query_unless_its_session_has_ended(
    url, database, driver
):
    with closing(driver.connect(url)) as connection:
        idle, pid = pool._Idle(connection, inf, None, None, None), connection.info.backend_pid
        pool._check(idle)
        assert database.query("SELECT query FROM pg_stat_activity WHERE pid = %s", [pid]) == [("",)]
        database.query("SELECT pg_terminate_backend(%s, 30000)", [pid])
        with pytest.raises(driver.Error):
            pool._check(idle)


def test_a_poolers_sessions_are_not_taken_for_a_shortage(url):
    with pgbouncer(url) as pooled_url, psycopg.connect(pooled_url) as pooled, psycopg.connect(url) as direct:
        assert free_slots.limits(pooled) == []
        server, *_ = free_slots.limits(direct)
        assert 0 < server.free < server.allowed


def test_a_rolling_deploy_of_thirty_queues_fits_sixty_connections_and_no_attempt_fails(project, limited):
    web = limited(60, [4] * 28)  # With the project's own two queues.

    def send_to_each(gate):
        for n in range(28):
            send(project, *(f"holds_and_sends {gate}-{n}-{k} {gate}" for k in range(2)), queue=f"q{n}")

    send_to_each("old")
    old = project.worker()
    old.wait_for_log("Jobs are waiting for connections")
    wait_for(project, running=56)

    new = project.worker()
    wait_until(lambda: project.database.query("SELECT count(*) FROM dramatiq.worker") == [(60,)])
    old.signal(signal.SIGTERM)
    old.wait_for_log("Stopping")
    send_to_each("new")
    wait_for(project, running=112)
    wait_until(lambda: any(line.startswith("new") for line in lines(project)))
    wait_until(lambda: can_connect(web))

    open_gate(project, "old")
    open_gate(project, "new")
    assert old.wait() == 0
    wait_for(project, done=224)
    assert unsuccessful_attempts(project) == []
    assert len(lines(project)) == 112
    assert new.get("/healthz") == (200, "ok\n")
