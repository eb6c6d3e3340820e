"""A real Prometheus on the written files, scraping a real dashboard and workers, all on loopback."""

import json
import math
import re
import signal
import urllib.parse
import urllib.request

from tests.faults.support import Proxy
from tests.support import COMMAND, wait_until

APP = """
broker = Broker(timings=broker.timings, metric_prefix="acme.jobs")
dramatiq.set_broker(broker)
registry.add_queue("scan", budget=1, max_wait=timedelta(seconds=1))
registry.add_queue("cron", budget=1)
registry.add_kind("hog", queue="scan")
registry.add_kind("tick", queue="cron")
registry.add_kind("doomed", queue="cron")

@actor
def hog():
    while True:
        time.sleep(0.05)

@actor(every=timedelta(seconds=1))
def tick(): ...

@actor(max_retries=0)
def doomed():
    raise ValueError
"""


class Prometheus:
    def __init__(self, app, folder, interval="500ms"):
        for name, pattern, shorter in (
            ("prometheus.yml", "15s", interval),
            ("rules.yml", r"(?<=for: )\dm", "1s"),
        ):
            (folder / name).write_text(re.sub(pattern, shorter, (folder / name).read_text()))
        options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        process = app.start(["prometheus", "--web.listen-address=127.0.0.1:0", *options])
        self.address = process.wait_for_log(r'msg="Listening on" address=(\S+)', 60)[1]
        process.wait_for_log("Server is ready", 60)

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def values(self, query):
        values = (float(series["value"][1]) for series in self.get("query", query=query)["result"])
        return [value for value in values if not math.isnan(value)]

    def firing(self, name=None):
        alerts = [alert for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"]
        return [
            alert for alert in alerts if name is None or alert["labels"]["alertname"] == f"Mainline{name}"
        ]


def test_a_database_that_hangs_fires_its_own_alert_and_no_other(app, url):
    app.write(APP)
    with Proxy(url) as proxy:
        proxy.refusing = True  # So the dashboard also has to start without it.
        dashboard = app.start([*COMMAND, "web", "--port=0"], DATABASE_URL=proxy.url)
        address = dashboard.wait_for_log(r"is at (\S+)")[1]
        proxy.refusing, proxy.silent = False, True
        assert app.run("monitoring", "out", "--dashboard", address).returncode == 0
        prometheus = Prometheus(app, app.folder / "out", interval="1s")

        def only(*names):
            firing = {alert["labels"]["alertname"] for alert in prometheus.firing()}
            return firing == {f"Mainline{name}" for name in names}

        wait_until(lambda: only("DatabaseDown"), 90, prometheus.firing)
        proxy.silent = False
        wait_until(lambda: only("NoWorker"), 90, prometheus.firing)


def test_prometheus_sees_a_live_system_and_then_its_workers_stop(app):
    app.write(APP)
    app.python("[hog.send() for _ in range(5)]; doomed.send()")
    serve = [*COMMAND, "worker", "--metrics-port=0", "--grace=0"]
    scans = [app.start([*serve, "scan"]) for _ in range(2)]
    app.start([*serve, "cron"])
    # Without the app, so that the scrape config has to supply the prefix.
    dashboard = app.start(
        [*COMMAND, "web", "--port=0"], MAINLINE_APP="", MAINLINE_DASHBOARD_PASSWORD="hunter2"
    )
    (app.folder / "password").write_text("hunter2\n")
    url = dashboard.wait_for_log(r"is at (\S+)")[1]
    written = app.run("monitoring", "out", "--dashboard", url, "--password-file", "password")
    assert written.returncode == 0, written.stderr
    prometheus = Prometheus(app, app.folder / "out")

    def eventually(condition, what=None):
        return wait_until(condition, 90, what or (lambda: prometheus.get("alerts")))

    grafana = json.loads((app.folder / "out/grafana.json").read_text())
    for query in (target["expr"] for panel in grafana["panels"] for target in panel["targets"]):
        query = query.replace("$queue", ".+").replace("$__rate_interval", "1m")
        eventually(lambda query=query: prometheus.values(query), query)
    series, label = re.fullmatch(
        r"label_values\((.*), (.*)\)", grafana["templating"]["list"][1]["query"]
    ).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": series}) == ["cron", "scan"]

    ready = '{queue="scan", state="ready"}'
    eventually(lambda: prometheus.values(f"acme_jobs_queue_depth{ready}") == [3, 3, 3])
    eventually(lambda: prometheus.values(f"queue:acme_jobs_depth{ready}") == [3])
    eventually(lambda: "held by hog (2)" in str(prometheus.firing("WaitTargetMissed")))
    eventually(lambda: prometheus.firing("DeadJobs") and prometheus.firing("Errors"))
    eventually(lambda: not prometheus.firing("NoWorker") + prometheus.firing("DashboardDown"))

    scans[0].signal(signal.SIGTERM)
    scans[1].kill()
    [alert] = eventually(lambda: prometheus.firing("NoWorker"))
    assert alert["labels"]["queue"] == "scan"
    eventually(lambda: prometheus.values(f"queue:acme_jobs_depth{ready}") == [5])
    assert prometheus.values('queue:acme_jobs_oldest_age_seconds{queue="scan"} > 1')

    dashboard.kill()
    eventually(lambda: prometheus.firing("DashboardDown"))
    assert [alert["labels"]["queue"] for alert in prometheus.firing("NoWorker")] == ["scan"]
