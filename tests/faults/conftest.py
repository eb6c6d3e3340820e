import pytest

from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database, migrate
from tests.faults.support import Proxy, pgbouncer
from tests.support import App


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def pooled_url(url):
    with pgbouncer(url) as pooled:
        yield pooled


@pytest.fixture(scope="module")
def own_server():
    """A server that a test may crash or reconfigure."""
    with temporary_postgres() as server:
        with Database(server.url) as database:
            migrate(database)
        yield server


@pytest.fixture
def own_app(own_server, tmp_path):
    own_server.start()
    app = App(tmp_path, own_server.url)
    app.database.query("TRUNCATE dramatiq.queue, dramatiq.attempt, dramatiq.worker")
    yield app
    app.close()
