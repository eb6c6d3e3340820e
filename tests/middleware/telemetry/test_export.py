import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider

from mainline_middleware import HttpMetrics, QueueReading, watch_queues
from mainline_middleware.telemetry.export import exporter
from mainline_middleware.telemetry.series import BOUNDS
from tests.middleware.support import App, page, samples, total, unique


@pytest.fixture
def watch():
    stops = []
    yield lambda read: stops.append(watch_queues(read)) or stops[-1]
    for stop in stops:
        stop()


def test_histograms_are_the_series_that_the_sdk_would_give():
    queue, registry = unique(), prometheus_client.CollectorRegistry()
    provider = MeterProvider([PrometheusMetricReader(scope_info_enabled=False, registry=registry)])
    theirs = provider.get_meter("test").create_histogram(
        "river.job.wait", "s", explicit_bucket_boundaries_advisory=BOUNDS
    )
    for seconds in (0, 0.001, 0.0011, 0.3, 1, 136, 600, 10**6):
        theirs.record(seconds, {"queue": queue, "kind": "work"})
        exporter().job_series("river")[queue, "work"].wait.record(seconds)
    expected = prometheus_client.generate_latest(registry).decode().splitlines()
    provider.shutdown()
    assert [line for line in page().splitlines() if queue in line and line.startswith("river_job_wait")] == [
        line for line in expected if queue in line
    ]


def test_queue_gauges_follow_their_sources_and_show_a_queue_once(watch):
    queue = unique()
    watch(lambda: [QueueReading(queue, 3, {}, None, stuck=1)])
    stop = watch(lambda: [QueueReading(queue, 9, {"ready": 5, "dead": 0}, 1.5)])
    assert total("river_queue_budget", queue=queue) == 3
    assert total("river_job_stuck", queue=queue) == 1
    assert total("river_job_active", queue=queue) == 0
    assert total("river_queue_depth", queue=queue, state="ready") == 5
    assert total("river_queue_oldest_age_seconds", queue=queue) == 1.5
    stop()
    assert total("river_queue_depth", queue=queue) is None
    assert total("river_queue_oldest_age_seconds", queue=queue) is None


def test_a_failing_source_leaves_the_rest_of_the_page(watch, caplog):
    queue = unique()
    watch(lambda: 1 / 0)
    watch(lambda: [QueueReading(queue, 3, {}, None)])
    assert total("river_queue_budget", queue=queue) == 3
    assert "their source failed" in caplog.text


def test_concurrent_scrapes_of_several_chains_each_get_every_family_once(app):
    for each in (app, App()):
        each.run(each.job(each.actor(lambda: None, actor_name="work")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            pages = list(pool.map(lambda _: list(exporter().collect()), range(16)))
    finally:
        sys.setswitchinterval(interval)
    for families in pages:
        names = [family.name for family in families]
        assert len(names) == len(set(names))
        assert {"target", "river_job_count", "river_job_active", "river_job_wait_seconds"} <= set(names)
    assert len(samples("river_job_count_total", queue=app.queue)) == 1


@pytest.mark.skipif(shutil.which("promtool") is None, reason="promtool is not installed")
def test_promtool_objects_to_nothing(app, watch):
    app.run(app.job(app.actor(lambda: None, actor_name="work")))
    watch(lambda: [QueueReading(app.queue, 3, {"ready": 5}, 1.5, 0)])
    list(HttpMetrics(lambda *_: [])({"REQUEST_METHOD": "GET"}, None))
    done = subprocess.run(["promtool", "check", "metrics"], input=page(), capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_thousands_of_queue_series_appear_in_a_process_with_no_chain(script):
    script("""
        watch_queues(lambda: [QueueReading(str(n), None, {"ready": 1, "dead": 1}, None) for n in range(1500)])
        text = page()
        assert len(samples("river_queue_depth", text)) == 3000 and "overflow" not in text
        assert total("river_job_active", text) is None
        assert total("target_info", text, service_name="mainline-jobs") == 1
    """)


@pytest.mark.parametrize("order", ["own_provider(); app = App()", "app = App(); own_provider()"])
def test_an_apps_own_metrics_share_the_page_whatever_its_resource(script, order):
    script(
        f"""
        import prometheus_client
        from opentelemetry import metrics
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.resources import Resource

        def own_provider():
            resource = Resource({{"a": "1"}}, "schema/1").merge(Resource({{"b": "2"}}, "schema/2"))
            metrics.set_meter_provider(provider := MeterProvider([PrometheusMetricReader()], resource))
            assert metrics.get_meter_provider() is provider
            metrics.get_meter("shop").create_counter("orders").add(2)

        {order}
        prometheus_client.Counter("refunds", "Refunds.").inc()
        app.run(app.job(app.actor(lambda: None, actor_name="work")))
        text = page()
        assert (total("orders_total", text), total("refunds_total", text), app.count()) == (2, 1, 1)
        assert total("target_info", text, service_name="shop") == 1
        assert text.count("# TYPE target_info") == 1
        """,
        OTEL_SERVICE_NAME="shop",
    )


def test_the_standard_switch_turns_metrics_off_and_the_boot_says_so(script):
    done = script(
        """
        import logging
        logging.basicConfig()
        app = App()
        address = serve_metrics(0)
        assert app.run(app.job(app.actor(lambda: 7, actor_name="work"))) == 7
        status, text = get(address, "/metrics")
        assert status == 200 and "river" not in text
        """,
        OTEL_SDK_DISABLED="true",
    )
    assert "WARNING" in done.stderr
    assert "Metrics are off, because OTEL_SDK_DISABLED" in done.stderr
