import json
import re
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import pytest

from mainline_actors import broker
from mainline_actors.products import product_import
from tests.support import wait_for_state, wait_until

ROOT = Path(__file__).parents[2]
# Mainline's dashboards query these, so they stay whatever promtool thinks of their spelling.
FIXED_NAMES = ("river_job_count", "river_job_active", "river_job_duration", "http_server_request_duration")


def fetch(address, path, method="GET"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(f"http://{address}{path}", method=method), timeout=30
    ) as response:
        return response.read().decode()


@pytest.fixture
def running(mainline):
    """The Procfile under honcho, as `make up` runs it: the web process's address, and the workers'."""
    procfile = (ROOT / "Procfile").read_text()
    (mainline.folder / "Procfile").write_text(procfile)
    # All but the dashboard, whose fixed port may be taken.
    names = [name for name in re.findall(r"^([\w-]+):", procfile, re.M) if name != "dashboard"]
    honcho = mainline.start([ROOT / "scripts/up", *names], PORT="0", STAND_IN_PORT="0")
    try:
        honcho.wait_for_log("stand-in for the App Store", 120)
        web = honcho.wait_for_log(r"Serving on http://(127\.0\.0\.1:\d+)", 120)[1]
        honcho.wait_for_log(r"(?s)(Metrics at.*?){9}", 120)
        yield web, re.findall(r"Metrics at http://(127\.0\.0\.1:\d+)", honcho.log)
    finally:
        honcho.signal(signal.SIGTERM)  # Its children have process groups of their own.
        honcho.wait(60)


def start_prometheus(mainline, targets):
    config = {
        "scrape_configs": [
            {"job_name": "mainline", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
        ]
    }
    (mainline.folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        f"--web.listen-address={address}",
    ]
    mainline.start(["prometheus", *options]).wait_for_log("ready to receive web requests")

    def query(promql):
        answer = json.loads(fetch(address, "/api/v1/query?" + urlencode({"query": promql})))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    return query


def test_the_procfile_runs_lean_and_prometheus_scrapes_it(running, mainline, database, send):
    web, workers = running
    query = start_prometheus(mainline, [web, *workers])
    assert len(set(workers)) == len(broker.registry.queues) == 9

    products = mainline.folder / "products.json"
    products.write_text('[{"id": "notes", "name": "Notes", "price": 5}]')
    wait_for_state(database, send(product_import.message(str(products))), "done")
    assert json.loads(fetch(web, "/api/v1/products/notes"))["price"] == "5.00"
    fetch(web, "/api/v1/widgets/1/publish", "POST")
    wait_until(lambda: database.query("SELECT live_release_id FROM mainline.widgets") == [(1,)])

    wait_until(lambda: query("sum(up)") == [10], 60)
    wait_until(lambda: query("sum(river_queue_budget)") == [36])
    wait_until(lambda: query('river_job_count_total{kind="widget_go_live", status="ok"}') == [1])
    wait_until(
        lambda: query('http_server_request_duration_seconds_count{http_route="/api/v1/products/<id>"}') == [1]
    )

    for address in [web, *workers]:
        page = fetch(address, "/metrics")
        check = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)
        findings = (check.stdout + check.stderr).splitlines()
        assert [line for line in findings if not line.startswith(FIXED_NAMES)] == []

    connections = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    """
    wait_until(lambda: database.query(connections)[0][0] <= 20, what=lambda: database.query(connections))
