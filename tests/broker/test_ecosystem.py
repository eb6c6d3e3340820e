"""Other people's Dramatiq libraries, each set up as its own manual says."""

import json
import socket
import sys
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime

import dramatiq
import pytest

from mainline_jobs import RoutingError
from mainline_middleware import Chain
from tests.middleware.support import total
from tests.support import count_states, job_row, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

SENTRY = """
import json
from uuid import UUID

import dramatiq
import sentry_sdk
from sentry_sdk.integrations.dramatiq import DramatiqIntegration
from sentry_sdk.transport import Transport

from mainline_jobs import Broker, Snooze, actor, registry

class ToFile(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("notes", "a") as file:
                file.write(json.dumps(event) + "\\n")

sentry_sdk.init(transport=ToFile(), integrations=[DramatiqIntegration()], auto_enabling_integrations=False)
dramatiq.set_broker(Broker())
registry.add_queue("work", budget=1)
for kind in "plain", "coroutine", "expected", "again", "snoozing":
    registry.add_kind(kind, queue="work")

@actor(max_retries=0)
def plain(id: UUID):
    sentry_sdk.set_tag("job", id.hex[-1])
    raise KeyError("plain")

@actor(max_retries=0)
async def coroutine():
    sentry_sdk.set_tag("job", "async")
    raise KeyError("coroutine")

@actor(throws=KeyError)
def expected():
    raise KeyError("expected")

@actor
def again():
    raise dramatiq.Retry(delay=3_600_000)

@actor
def snoozing():
    from datetime import timedelta
    raise Snooze(timedelta(hours=1))
"""


def test_sentry_gets_each_error_once_with_its_jobs_own_scope(app):
    (app.folder / "app.py").write_text(SENTRY)
    trace = app.python("""
        plain.send(UUID(int=7)); coroutine.send(); expected.send(); again.send(); snoozing.send()
        print(sentry_sdk.get_traceparent().partition("-")[0])
    """)
    worker = app.worker()
    wait_until(lambda: count_states(app.database) == {"dead": 3, "retrying": 1, "scheduled": 1})
    events = [json.loads(line) for line in app.notes]
    print([(e.get("logger"), e.get("logentry"), e.get("transaction")) for e in events])
    assert sorted((e["transaction"], e.get("tags", {}).get("job")) for e in events) == [
        ("coroutine", "async"),
        ("plain", "7"),
    ]
    for event in events:
        error = event["exception"]["values"][-1]
        assert (error["type"], error["mechanism"]["type"]) == ("KeyError", "dramatiq")
        assert event["contexts"]["trace"]["trace_id"] == trace
    assert "Unexpected failure" not in worker.log


def test_periodiq_sends_its_ticks_and_skips_a_stale_one(broker, database, routed, start_worker, ran):
    import periodiq

    broker.add_middleware(periodiq.PeriodiqMiddleware(skip_delay=3600))
    work = routed(actor_name="work", periodic=periodiq.cron("* * * * *"))(lambda: ran.append("tick"))
    for tick in datetime(2020, 1, 1, tzinfo=UTC), datetime.now(UTC):
        periodiq.Scheduler([work]).send_actors([work], tick)
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 2})
    assert ran == ["tick"]


def test_flask_dramatiq_runs_jobs_in_the_app_and_its_prometheus_page_counts_them(app):
    (app.folder / "app.py").write_text("""
import dramatiq, flask, flask_dramatiq
from dramatiq.middleware import default_middleware
from dramatiq.middleware.prometheus import Prometheus
from mainline_jobs import registry

site = flask.Flask("shop")
site.config["DRAMATIQ_BROKER"] = "mainline_jobs:Broker"
jobs = flask_dramatiq.Dramatiq(site)
dramatiq.set_broker(jobs.broker)
if Prometheus not in default_middleware:
    jobs.broker.add_middleware(Prometheus())
registry.add_queue("work", budget=1)
registry.add_kind("name", queue="work")

@jobs.actor(store_results=True)
def name():
    return flask.current_app.name
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    app.env |= {
        "dramatiq_prom_host": "127.0.0.1",
        "dramatiq_prom_port": str(port),
        "dramatiq_prom_db": str(app.folder / "counts"),
    }
    worker = app.worker()
    assert app.python("print(name.send().get_result(block=True, timeout=30_000))") == "shop"

    def page():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=10) as response:
            return response.read().decode() or "(empty)"

    assert total("dramatiq_messages_total", wait_until(page), queue_name="work", actor_name="name") == 1
    assert worker.metric("river_job_count_total", kind="name") == 1


def test_middleware_can_be_placed_by_a_prometheus_that_is_not_there(broker):
    from dramatiq.middleware.prometheus import Prometheus

    class First(dramatiq.Middleware): ...

    class Last(dramatiq.Middleware): ...

    broker.add_middleware(First(), before=Prometheus)
    broker.add_middleware(Prometheus())
    broker.add_middleware(Last(), after=Prometheus)
    order = [type(one) for one in broker.middleware]
    assert order[:2] + order[-2:] == [First, Chain, Prometheus, Last]


def test_django_dramatiqs_own_actor_runs_in_one_of_the_apps_queues(app):
    (app.folder / "app.py").write_text("""
from uuid import UUID
import django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=["django_dramatiq"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    DRAMATIQ_BROKER={
        "BROKER": "mainline_jobs.Broker",
        "MIDDLEWARE": [
            "dramatiq.middleware.TimeLimit",
            "dramatiq.middleware.Retries",
            "django_dramatiq.middleware.AdminMiddleware",
            "django_dramatiq.middleware.DbConnectionsMiddleware",
        ],
    },
)
django.setup()

from django_dramatiq.models import Task
from django_dramatiq.tasks import delete_old_tasks
from mainline_jobs import actor, registry

registry.add_queue("cleanup", budget=1)
registry.add_kind("delete_old_tasks", queue="cleanup")
registry.add_kind("typed", queue="cleanup")

@actor
def typed(id: UUID):
    assert id.int == 7
""")
    app.python("call_command('migrate'); delete_old_tasks.send(); typed.send(UUID(int=7))")
    worker = app.start([sys.executable, "-m", "dramatiq", "app", "--processes", "1", "--threads", "1"])
    wait_until(lambda: count_states(app.database) == {"done": 2}, what=lambda: worker.log)
    recorded = app.python("print(*Task.tasks.values_list('queue_name', 'status'))")
    assert recorded == "('cleanup', 'done') ('cleanup', 'done')"
    assert "CRITICAL" not in worker.log


@pytest.mark.parametrize("routed_first", [True, False])
def test_a_route_overrules_the_queue_that_a_library_names(
    broker, database, start_either_worker, routed_first
):
    broker.registry.add_queue("work", budget=1)
    if routed_first:
        broker.registry.add_kind("theirs", queue="work")
    theirs = dramatiq.actor(lambda: None, actor_name="theirs", queue_name="library", broker=broker)
    if not routed_first:
        broker.registry.add_kind("theirs", queue="work")
    assert broker.get_declared_queues() == {"work"}
    start_either_worker()
    wait_for_state(database, message := theirs.send(), "done")
    assert job_row(database, message)["queue"] == "work"


def test_an_actor_that_names_another_of_the_apps_queues_still_fails_the_boot_check(broker, routed):
    routed("media", actor_name="resize")(lambda: None)
    routed("email", actor_name="greet")(lambda: None)
    broker.registry.add_kind("strayed", queue="media")
    dramatiq.actor(lambda: None, actor_name="strayed", queue_name="email", broker=broker)
    with pytest.raises(RoutingError, match="'strayed' says queue 'email', but is routed to 'media'"):
        broker.registry.check(broker)
