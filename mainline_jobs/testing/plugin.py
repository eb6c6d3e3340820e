"""The pytest plugin. It adds three fixtures, and does nothing for a test that asks for none of them."""

from collections.abc import Iterator

import dramatiq.broker
import pytest

from mainline_jobs.broker import Broker
from mainline_jobs.django_advice import has_the_app
from mainline_jobs.testing.sandbox import Sandbox, open_sandbox


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    if has_the_app():
        session.config.pluginmanager.import_plugin("mainline_jobs.django.pytest_plugin")


@pytest.fixture
def mainline_broker() -> Broker:
    """The app's broker. It needs no database. Override this if yours is not Dramatiq's global broker."""
    # Not get_broker, which would make a default one for a server on localhost.
    broker = dramatiq.broker.global_broker
    if not isinstance(broker, Broker):
        pytest.fail(
            "No Mainline Jobs broker is set. Import the module that calls dramatiq.set_broker(Broker()) "
            "in conftest.py, or override the mainline_broker fixture.",
            pytrace=False,
        )
    return broker


@pytest.fixture(scope="session")
def mainline_database_url() -> Iterator[str]:
    """The URL of a new database for the test run, on `DATABASE_URL`'s server or else on a temporary one.

    Override this to return your own test database's URL if your code calls `broker.using`. The sandbox
    migrates that database, and empties its `dramatiq` schema before each test.
    """
    from mainline_jobs.local import scratch_database

    with scratch_database() as url:
        yield url


@pytest.fixture
def mainline_sandbox(mainline_broker: Broker, mainline_database_url: str) -> Iterator[Sandbox]:
    """A `Sandbox` for `mainline_broker` on `mainline_database_url`, with no jobs in it."""
    with open_sandbox(mainline_broker, mainline_database_url) as sandbox:
        yield sandbox
