import sys
from pathlib import Path

import dramatiq
import pytest

# Importing the app sets the global broker, which the other tests of this process must not inherit.
_before = dramatiq.broker.global_broker
import mainline_actors  # noqa: E402
from mainline_actors import sample  # noqa: E402
from mainline_actors.standin import StandIn  # noqa: E402
from mainline_jobs import Broker  # noqa: E402

dramatiq.broker.global_broker = _before


@pytest.fixture
def app_store():
    with StandIn(chart_seconds=0, review_seconds=0) as stand_in:
        yield stand_in


@pytest.fixture
def mainline(app, url, app_store, monkeypatch):
    """The reference app with its sample data, in this process and for the processes that `app` starts."""
    settings = {
        "DATABASE_URL": url,
        "APP_STORE_URL": app_store.url,
        "MAINLINE_APP": "mainline_actors",
        "MAINLINE_FILES": str(app.folder),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    app.env |= settings | {"PATH": f"{Path(sys.executable).parent}:{app.env['PATH']}"}
    sample.load()
    return app


@pytest.fixture
def send(url):
    """Sends one of the app's messages. The app's own broker would keep the first test's database."""
    broker = Broker(url, registry=mainline_actors.broker.registry)
    yield broker.enqueue
    broker.close()
