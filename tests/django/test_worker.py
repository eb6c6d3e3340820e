"""`manage.py jobs worker`, in real processes."""

import json
import signal
from contextlib import closing

import dramatiq
import psutil
import pytest

from mainline_jobs import Broker, Registry
from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import schema
from mainline_jobs.store.databases import scratch_database_on
from tests.django.conftest import Project
from tests.support import count_states, wait_until

POOL = "options['pool'] = {'min_size': 1, 'max_size': 2}"
PERSISTENT = "DATABASES['default']['CONN_MAX_AGE'] = None"
# Eight connections, opened while the apps load.
EARLY_POOL = "options['pool'] = {'min_size': 8}; INSTALLED_APPS.append('early')"
EARLY = "from django.db import connection\nconnection.pool.open(wait=True)\nconnection.ensure_connection()"
TENANTS = """
from mainline_jobs.django import broker

registry.add_kind("schemas", queue="quick")

def in_tenant(job, proceed):
    connection.set_tenant(job.message.args[0])
    try:
        return proceed(job)
    finally:
        connection.set_schema_to_public()

broker.chain.add_layer(in_tenant)

def schema():
    with connection.cursor() as cursor:
        cursor.execute("SHOW search_path")
        return cursor.fetchone()[0]

@actor(max_retries=0, store_results=True)
async def schemas(tenant):
    return [await sync_to_async(schema)(), await asyncio.to_thread(schema), connection.tenant]
"""
SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.dramatiq import DramatiqIntegration

class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("notes", "a") as file:
                file.write(json.dumps(event) + "\\n")

integrations = [DjangoIntegration(), DramatiqIntegration()]
sentry_sdk.init(transport=ToFile(), integrations=integrations, auto_enabling_integrations=False)
"""


@pytest.fixture(scope="module")
def server():
    with temporary_postgres() as server:
        yield server


@pytest.fixture
def restartable(tmp_path, server):
    with scratch_database_on(server.url) as url, closing(Project(tmp_path, url)) as project:
        yield project


def migrate(project, *settings):
    """Without the time that `manage.py migrate` takes to start."""
    project.configure(*settings)
    schema.migrate(project.database)
    project.database.query("CREATE TABLE store_line (id bigserial PRIMARY KEY, text text UNIQUE)")


def send(project, *calls, queue="quick"):
    """Each call is a kind and its arguments."""
    registry = Registry()
    registry.add_queue(queue, budget=1)
    broker = Broker(project.database, registry=registry)
    for kind, *args in map(str.split, calls):
        broker.enqueue(dramatiq.Message(queue, kind, tuple(args), {}, {"queue": queue}))


def run_in_turn(project, *calls):
    for call in calls:
        send(project, call)
        wait_until(lambda: count_states(project.database).keys() <= {"done", "dead"})


def lines(project):
    return [text for (text,) in project.database.query("SELECT text FROM store_line ORDER BY id")]


def wait_for(project, **states):
    wait_until(lambda: count_states(project.database) == states, what=lambda: count_states(project.database))


@pytest.mark.parametrize("connections", [EARLY_POOL, PERSISTENT], ids=["pool", "persistent"])
def test_no_job_fails_after_a_database_restart_or_for_what_another_left(restartable, server, connections):
    project = restartable
    migrate(project, connections)
    (project.folder / "early.py").write_text(EARLY)
    worker = project.worker("quick")
    run_in_turn(project, "leave_open", "write a", "overrun", "write b", "awrite c", "thread_write t")
    server.stop()
    server.start()
    run_in_turn(project, "thread_write u", "awrite d", "write e", "store.tasks.add 1 2", "forks")
    assert count_states(project.database) == {"done": 10, "dead": 1}
    assert lines(project) == ["a", "b", "c after 2", "t", "u", "d after 5", "e", "1+2", "4 sessions"]
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_queue_waits_for_neither_the_thread_nor_the_pool_that_another_is_holding(project):
    migrate(project, POOL)
    project.worker()
    waiting = """
        SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'
    """
    with project.database.connect() as holder:
        holder.query("SELECT pg_advisory_lock(1)")
        send(project, "ahold", "ahold", "hold", queue="slow")
        wait_until(lambda: project.database.query(waiting) == [(3,)])
        send(project, "awrite a")
        wait_for(project, running=3, done=1)
    wait_for(project, done=4)


def test_it_runs_in_several_processes_and_reloads(project):
    migrate(project)
    worker = project.worker("quick", "--processes", "2", "--reload", "--settings=settings")
    wait_until(lambda: len(worker.pids) == 2)
    source = project.folder / "store" / "elsewhere.py"
    source.write_text(source.read_text().replace("found by its route", "reloaded"))
    wait_until(lambda: len(worker.pids) == 4, what=lambda: worker.log)
    wait_until(lambda: not any(map(psutil.pid_exists, worker.pids[:2])))
    send(project, "store.elsewhere.hidden")
    wait_for(project, done=1)
    assert project.database.query("SELECT result::text FROM dramatiq.job") == [('"reloaded"',)]


def test_under_gevent_djangos_refusal_of_the_orm_to_coroutines_hangs_nothing(project):
    migrate(project)
    worker = project.worker("quick", "--gevent")
    run_in_turn(project, "awrite a", "awrite b", "plain_coroutine")
    errors = project.database.query("SELECT error_type FROM dramatiq.job WHERE state = 'dead'")
    assert errors == [("SynchronousOnlyOperation",)] * 2
    assert lines(project) == ["from a coroutine"]
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


@pytest.mark.dramatiq
def test_sentry_gets_each_error_once_on_psycopg2(project):
    migrate(project, "import sys; sys.modules['psycopg'] = None")
    project.configure(SENTRY)
    project.worker("quick")
    run_in_turn(project, "write twice", "write twice", "store.tasks.decline no", "awrite last")
    events = [json.loads(line) for line in project.notes]
    assert [(event["transaction"], event["exception"]["values"][-1]["type"]) for event in events] == [
        ("write", "IntegrityError"),
        ("store.tasks.decline", "Declined"),
    ]


def test_an_async_job_has_no_thread_until_it_uses_the_orm(project):
    migrate(project)
    project.worker("quick")
    send(project, "count_threads")
    wait_for(project, done=2)
    [(result,)] = project.database.query("SELECT result::text FROM dramatiq.job WHERE kind = 'count_threads'")
    assert json.loads(result) == [True, 0, 1]


def test_an_async_job_is_in_the_tenant_that_its_layer_chose_on_every_thread(project):
    migrate(project, PERSISTENT, "DATABASES['default']['ENGINE'] = 'tenant_engine'")
    with (project.folder / "store" / "jobs.py").open("a") as file:
        file.write(TENANTS)
    send(project, "schemas acme", "schemas globex")
    project.worker("quick")
    wait_for(project, done=2)
    results = project.database.query("SELECT result::text FROM dramatiq.job ORDER BY 1")
    assert [json.loads(text) for (text,) in results] == [["acme"] * 3, ["globex"] * 3]
