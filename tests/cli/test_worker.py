import signal
import socket

import pytest
from psycopg2.extensions import make_dsn

from tests.support import count_states, wait_until

MODES = pytest.mark.parametrize("mode", [[], ["--gevent"]], ids=["threads", "gevent"])

QUEUES = """
import threading
from dramatiq.threading import is_gevent_active

for name, budget in ("scan", 4), ("cron", 1), ("other", 1):
    registry.add_queue(name, budget=budget)
    registry.add_kind(name, queue=name)
scanning = []

@actor
def scan():
    scanning.append(1)
    note("scanning", len(scanning))
    while not os.path.exists("finish"):
        time.sleep(0.01)
    scanning.pop()

@actor
def cron():
    note("cron", is_gevent_active(), *sorted({"flask", "jinja2", "rich"} & sys.modules.keys()))

@actor
def other(): ...
"""


@pytest.fixture
def send(routed):
    """Send jobs from this process, which has only the app's routes."""
    kinds = {name: routed(name, actor_name=name)(lambda *args: None) for name in ("scan", "cron", "other")}
    return lambda kind, *args: kinds[kind].send(*args)


@MODES
def test_a_burst_takes_exactly_its_budget_and_holds_up_no_other_queue(app, send, mode):
    for _ in range(30):
        send("scan")
    worker = app.write(QUEUES).worker(*mode)
    wait_until(lambda: len(app.notes) >= 4)
    send("cron")
    send("other")
    wait_until(lambda: count_states(app.database) == {"running": 4, "ready": 26, "done": 2})
    assert f"cron {bool(mode)}" in app.notes
    assert worker.metric("river_job_active", queue="scan") == 4

    (app.folder / "finish").touch()
    wait_until(lambda: count_states(app.database) == {"done": 32})
    assert max(int(line.split()[1]) for line in app.notes if line.startswith("scanning")) == 4
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


@pytest.mark.parametrize("queues", [["cron"], ["other", "cron", "other"]])
def test_a_worker_serves_only_the_queues_that_it_is_given(app, send, queues):
    for kind in ("scan", "other", "cron"):
        send(kind)
    app.write(QUEUES).worker(*queues)
    served = sorted({(queue,) for queue in queues})
    done = "SELECT queue FROM dramatiq.job WHERE state = 'done' ORDER BY 1"
    wait_until(lambda: app.database.query(done) == served)
    assert app.database.query("SELECT queue_name FROM dramatiq.worker ORDER BY 1") == served


@MODES
def test_the_metrics_are_true_after_jobs_that_raise_exit_and_pass_their_time_limit(app, send, mode):
    for how in ("raise", "exit", "overrun"):
        send("cron", how)
    worker = app.write("""
        registry.add_queue("cron", budget=3)
        registry.add_kind("cron", queue="cron")

        @actor(max_retries=4, min_backoff=1, time_limit=50)
        def cron(how):
            if how == "raise":
                raise ValueError
            if how == "exit":
                sys.exit(0)
            while True:
                time.sleep(0.005)
    """).worker(*mode)
    wait_until(lambda: count_states(app.database) == {"dead": 3})
    assert worker.metric("river_job_active", queue="cron") == 0
    assert worker.metric("river_job_count_total") == 15
    buckets = [worker.metric("river_job_count_total", status="error", attempt=n) for n in ("1", "2", ">=3")]
    assert buckets == [3 * 1, 3 * 1, 3 * 3]


def test_a_worker_takes_its_metrics_address_and_prefix(app):
    with socket.socket() as held:
        # Bound but not listening, the port is kept from other tests and can still be served.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        app.write('dramatiq.set_broker(Broker(metric_prefix="acme"))\n' + QUEUES)
        worker = app.worker("scan", "--metrics-host", "127.0.0.1", "--metrics-port", str(port))
    assert worker.address == f"http://127.0.0.1:{port}"
    assert worker.metric("acme_queue_budget", queue="scan") == 4


@pytest.mark.parametrize(
    ("queue", "more", "error"),
    [("corn", "", "Did you mean 'cron'"), ("cron", "registry.add_kind('dead', 'scan')", "has no actor")],
)
def test_a_worker_with_bad_routing_claims_nothing_and_says_why(app, send, queue, more, error):
    send("cron")
    done = app.write(QUEUES + more).run("worker", queue)
    assert done.returncode == 1
    assert done.stderr.startswith("RoutingError")
    assert error in done.stderr
    assert count_states(app.database) == {"ready": 1}


def test_a_worker_that_the_database_refuses_says_why_without_the_password(app):
    url = make_dsn(app.env["DATABASE_URL"], user="nobody_at_all", password="hunter2")
    done = app.write(QUEUES).run("worker", DATABASE_URL=url)
    assert done.returncode == 1
    assert "nobody_at_all" in done.stderr
    assert "hunter2" not in done.stderr + done.stdout
    assert "Traceback" not in done.stderr
