import signal
import socket
import urllib.error
import urllib.request
from contextlib import closing

import pytest

from tests.support import COMMAND, App, wait_until


def test_it_serves_loopback_holds_no_connection_and_stops_cleanly(app):
    web = app.start([*COMMAND, "web", "--port", "0"], MAINLINE_APP="")
    address = web.wait_for_log(r"The dashboard is at (http://127\.0\.0\.1:\d+)\n")[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    assert b"No queues yet" in opener.open(address).read()
    with pytest.raises(urllib.error.HTTPError, match="403"):
        opener.open(urllib.request.Request(address, headers={"X-Forwarded-For": "192.0.2.1"}))
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    wait_until(lambda: app.database.query(sessions) == [(1,)])
    assert b'http_route="/"' in opener.open(f"{address}/metrics").read()
    web.signal(signal.SIGTERM)
    assert web.wait() == 0


def test_it_starts_before_the_schema_is_there_and_says_what_to_do(tmp_path, empty_url):
    with closing(App(tmp_path, empty_url)) as app:
        web = app.start([*COMMAND, "web", "--port", "0"], MAINLINE_APP="")
        address = web.wait_for_log(r"The dashboard is at (\S+)\n")[1]
        with pytest.raises(urllib.error.HTTPError, match="503") as answer:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address)
        assert b"mainline-jobs migrate" in answer.value.read()


def test_another_address_needs_a_password(app):
    refused = app.run("web", "--host", "0.0.0.0", "--port", "0")
    assert refused.returncode == 1
    assert "Set MAINLINE_DASHBOARD_PASSWORD" in refused.stderr


def test_a_port_that_is_taken_is_an_error_with_its_fix(app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = app.run("web", "--port", str(taken.getsockname()[1]), MAINLINE_APP="")
    assert refused.returncode == 1
    assert "Choose another with --host or --port" in refused.stderr
