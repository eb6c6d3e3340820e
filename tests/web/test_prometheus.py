import socket

from prometheus_client.parser import text_string_to_metric_families

from mainline_jobs.web import dashboard
from mainline_middleware import metrics_app
from mainline_middleware.telemetry import instruments
from tests.support import wait_until


def test_metrics_show_a_queue_that_has_no_worker(site, routed, broker):
    job = routed("unserved", actor_name="job")(lambda: None)
    broker.database.retrying(broker.publish)
    job.send()
    job.send()
    client = site.test_client()

    samples = [
        s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples
    ]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    assert values("river_queue_depth", queue="unserved", state="ready") == [2]
    assert values("river_queue_oldest_age_seconds", queue="unserved")[0] > 0
    assert values("river_queue_workers", queue="unserved") == [0]
    assert values("river_queue_budget", queue="unserved") == []


def test_a_dashboards_gauges_are_on_its_own_page_alone(site, url):
    other = dashboard(url, authorize=lambda request: True, metric_prefix="acme")
    assert "acme_database_up 1" in other.test_client().get("/metrics").text
    page = site.test_client().get("/metrics").text
    assert "river_database_up 1" in page
    assert "acme_database_up" not in page
    assert b"database_up" not in b"".join(metrics_app()({}, lambda *_: None))


def test_discovery_has_a_target_for_each_live_process(site, app):
    app.write("""
        for name in "first", "second":
            registry.add_queue(name, budget=1)
            registry.add_kind(name, queue=name)
            actor(lambda: None, actor_name=name)
    """)
    worker = app.worker()
    wait_until(lambda: app.database.query("SELECT count(*) FROM dramatiq.worker") == [(2,)])
    client = site.test_client()
    address = worker.address.removeprefix("http://")
    assert [entry["targets"] for entry in client.get("/discovery").json] == [[address]]

    app.database.query("UPDATE dramatiq.worker SET host = 'box', metrics_address = '0.0.0.0:9464'")
    assert client.get("/discovery").json == [{"targets": ["box:9464"], "labels": {"host": "box"}}]

    worker.kill()
    wait_until(lambda: client.get("/discovery").json == [])


def test_discovery_keeps_hosts_on_loopback_apart(site, routed, start_worker, database):
    for queue in "first", "second":
        routed(queue, actor_name=queue)(lambda: None)
    start_worker()
    wait_until(lambda: database.query("SELECT count(*) FROM dramatiq.worker") == [(2,)])
    here = socket.gethostname()
    database.query(
        "UPDATE dramatiq.worker SET metrics_address = '127.0.0.1:9464', "
        "host = CASE queue_name WHEN 'first' THEN %s ELSE 'box' END",
        [here],
    )
    found = {entry["labels"]["host"]: entry["targets"] for entry in site.test_client().get("/discovery").json}
    assert found == {here: ["127.0.0.1:9464"], "box": ["box:9464"]}


def test_the_dashboard_serves_the_series_and_labels_that_the_reference_lists(site, routed, broker):
    routed("listed", actor_name="job")(lambda: None)
    broker.database.retrying(broker.publish)
    families = text_string_to_metric_families(site.test_client().get("/metrics").text)
    served = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    listed = {one.prometheus_name("river"): set(one.labels) for one in instruments.DASHBOARD}
    assert listed.items() <= served.items()
