import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import dramatiq
import pytest

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.local import LocalPostgres, temporary_postgres
from mainline_jobs.store import Database
from mainline_jobs.store.databases import scratch_database_on
from mainline_jobs.worker import Worker
from tests.support import QUICK, App, migrated_template

# Taken out of the environment, so that no test can reach that database's own tables or a real collector.
GIVEN_URL = os.environ.pop("DATABASE_URL", "")
for name in [name for name in os.environ if name.startswith(("OTEL_", "MAINLINE_"))]:
    del os.environ[name]
# A background command may start with these ignored, which every process of a test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    """Begin two of the four pytest workers on the modules whose tests mostly wait for other processes.

    Each worker is dealt a quarter of the list. The other two then keep the cores busy, and the run ends on
    short tests and not on a few that sleep.
    """
    by_module = {}
    for item in items:
        by_module.setdefault(item.path, []).append(item)
    waiting, busy = [], []
    for tests in by_module.values():
        with_processes = sum(not {"app", "own_app"}.isdisjoint(test.fixturenames) for test in tests)
        # The middleware's tests have an `app` of their own, which runs in this process.
        waits = with_processes > len(tests) / 2 and "middleware" not in tests[0].nodeid.split("/")
        (waiting if waits else busy).extend(tests)
    half = len(waiting) // 2
    middle = len(items) // 2 - half
    items[:] = waiting[:half] + busy[:middle] + waiting[half:] + busy[middle:]
    # In CI, `make lint` runs beside the first tests. Once it has filled mypy's cache, this test is quick.
    items.sort(key=lambda item: "strict_mypy" in item.name)


def pytest_collection_finish():
    """Freeze what has been collected, so that each full garbage collection does not walk it again."""
    gc.freeze()


def _speed_up(url):
    """Turn off what a throwaway server does not need. tests/store/plans has its own, with JIT on."""
    with Database(url).connect() as connection:
        for setting in ("fsync", "full_page_writes", "jit"):
            connection.query_alone(f"ALTER SYSTEM SET {setting} = off")
        connection.query("SELECT pg_reload_conf()")


def _server_in_memory():
    """A temporary server, in memory if there is room, since each test copies a database of 500 files."""
    if not os.access("/dev/shm", os.W_OK) or shutil.disk_usage("/dev/shm").free < 8 * 2**30:
        return temporary_postgres()
    folder = Path(tempfile.mkdtemp(prefix="mainline-postgres-", dir="/dev/shm"))
    folder.chmod(0o711)  # Under root, the server runs as another account.
    return LocalPostgres(folder, temporary=True)


@pytest.fixture(scope="session")
def server_url():
    if GIVEN_URL:
        yield GIVEN_URL
    else:
        with _server_in_memory() as server:
            _speed_up(server.url)
            yield server.url


@pytest.fixture
def empty_url(server_url):
    with scratch_database_on(server_url) as url:
        yield url


@pytest.fixture(scope="session")
def other_server():
    with temporary_postgres() as server:
        _speed_up(server.url)
        yield server


@pytest.fixture
def other_empty_url(other_server):
    """A database on a second server, for a second shard."""
    with scratch_database_on(other_server.url) as url:
        yield url


@pytest.fixture(scope="session")
def template(server_url):
    with migrated_template(server_url) as options:
        yield options


@pytest.fixture
def url(server_url, template):
    with scratch_database_on(server_url, template) as url:
        yield url


@pytest.fixture
def database(url):
    with Database(url) as database:
        yield database


@pytest.fixture
def broker(url, monkeypatch):
    """The global broker for one test, with an empty registry of its own."""
    broker = Broker(url, registry=Registry(), timings=QUICK)
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    yield broker
    broker.close()


@pytest.fixture
def routed(broker):
    """`@routed("queue", budget=2, max_retries=0)` declares the queue (if new), the route and the actor."""

    def routed(queue="work", budget=2, fleet_limit=None, max_wait=None, **options):
        def declare(fn):
            if queue not in broker.registry.queues:
                broker.registry.add_queue(queue, budget=budget, fleet_limit=fleet_limit, max_wait=max_wait)
            broker.registry.add_kind(options.get("actor_name", fn.__name__), queue=queue)
            return actor(fn, broker=broker, **options)

        return declare

    return routed


@pytest.fixture
def start_worker(broker):
    """Start a worker in this process. Several are as good as separate ones, but for crashes and signals."""
    workers = []

    def start(*queues):
        workers.append(Worker(broker, queues))
        workers[-1].start()
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop(grace=0)


@pytest.fixture(params=["ours", "dramatiq"])
def start_either_worker(request, broker, start_worker):
    """Start our worker, and in a second run of the test Dramatiq's own."""

    def start():
        if request.param == "ours":
            return start_worker()
        threads = sum(queue.budget for queue in broker.registry.queues.values())
        worker = dramatiq.Worker(broker, worker_threads=threads, worker_timeout=20)
        worker.start()
        request.addfinalizer(worker.stop)
        return worker

    return start


@pytest.fixture(params=[(), ("--gevent",)], ids=["threads", "gevent"])
def mode(request):
    """A worker's arguments for each way of running jobs."""
    return request.param


@pytest.fixture
def ran():
    return []


@pytest.fixture
def app(tmp_path, url):
    app = App(tmp_path, url)
    yield app
    app.close()


# Not for the session: while Playwright is open, no other test could start an event loop in this thread.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # The headless shell is Chromium without the browser's own interface, and takes half the CPU.
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    chromium = next(filter(None, map(shutil.which, names)), None)
    assert chromium, "These tests need Chromium on the PATH."
    flags = [
        "--host-resolver-rules=MAP rebound.test 127.0.0.1",
        "--no-proxy-server",
        # An emulated graphics card would take more time than the tests.
        "--disable-gpu",
        "--disable-software-rasterizer",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some jobs log half a surrogate pair on purpose, which xdist cannot pass between its processes."""
    report = yield
    report.sections = [(title, text.encode(errors="replace").decode()) for title, text in report.sections]
    return report
