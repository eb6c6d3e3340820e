import threading

import pytest
from werkzeug.serving import make_server

from mainline_jobs.store import Database
from mainline_jobs.web.app import build


@pytest.fixture
def site(url):
    """The dashboard as `mainline-jobs web` builds it with no password."""
    return build(Database(url), None, None, "river")


@pytest.fixture
def serve():
    """Serve a WSGI app on a free loopback port, and return its URL."""
    servers = []

    def serve(app):
        servers.append(make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].port}"

    yield serve
    for server in servers:
        server.shutdown()
