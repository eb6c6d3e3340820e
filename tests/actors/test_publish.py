import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mainline_actors.storage import transaction
from mainline_actors.widgetcraft import start_publish
from tests.support import endings, wait_until

QUEUES = ("publish", "media", "release", "cron_short")
STEPS = [
    "widget_publish",
    *["media_process_asset"] * 2,
    "release_submit",
    "release_status_poll",
    "widget_go_live",
]


def publish(widget_id):
    with transaction() as db:
        return start_publish(db, widget_id)


def finished(database):
    return database.query("SELECT count(finished_at) FROM mainline.publishes")[0][0]


@pytest.mark.dramatiq
@pytest.mark.parametrize("options", [(), ("--gevent",)], ids=["threads", "gevent"])
def test_simultaneous_publishes_of_a_widget_go_live_one_after_another(mainline, database, app_store, options):
    app_store.review_seconds = 3600
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(publish, [1, 1, 1])) == [1, 2, 3]
    database.query("INSERT INTO mainline.widgets VALUES (2, '')")  # No name, so its review fails.
    publish(2)
    mainline.worker(*QUEUES, *options)

    snoozed = "SELECT id FROM dramatiq.job WHERE kind = 'release_status_poll' AND state = 'scheduled'"
    wait_until(lambda: len(database.query(snoozed)) == 2)
    assert sorted(app_store.submitted) == ["1", "4"]
    polls = [id for (id,) in database.query(snoozed)]
    app_store.review_seconds = 0
    database.query("SELECT dramatiq.retry(%s::uuid[])", [polls])
    wait_until(lambda: finished(database) == 4)

    spans = database.query(
        "SELECT started_at, finished_at FROM mainline.publishes WHERE widget_id = 1 ORDER BY release_id"
    )
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans))
    assert dict(database.query("SELECT id, live_release_id FROM mainline.widgets")) == {1: 3, 2: None}
    assert database.query("SELECT count(sha256) FROM mainline.assets") == [(2,)]
    assert [ending for ending, _ in endings(database, polls[0])] == ["snoozed", "done"]


def test_cancelling_its_last_step_lets_a_widget_past_an_abandoned_publish(mainline, database):
    publish(1)
    database.query("SELECT dramatiq.cancel(array_agg(id)) FROM dramatiq.job")
    publish(1)
    assert database.query("SELECT kind FROM dramatiq.job WHERE state = 'ready'") == [("widget_publish",)]


@pytest.fixture
def collector():
    """A loopback OTLP receiver: the settings that export to it, and the spans that it was sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(s for r in request.resource_spans for scope in r.scope_spans for s in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}, spans
        server.shutdown()


@pytest.mark.dramatiq
def test_one_trace_runs_from_the_request_through_the_sends_to_every_step(mainline, collector):
    settings, spans = collector
    request = (
        "from mainline_actors.web import app; app.test_client().post('/api/v1/widgets/1/publish').close()"
    )
    web = mainline.start([sys.executable, "-c", request], **settings)
    mainline.worker(*QUEUES, **settings)
    assert web.wait() == 0

    root = wait_until(lambda: next((span for span in spans if span.name.startswith("POST")), None))

    def jobs():
        return [s for s in spans if s.trace_id == root.trace_id and s.kind == s.SPAN_KIND_CONSUMER]

    wait_until(lambda: len(jobs()) == len(STEPS), what=lambda: [span.name for span in spans])
    assert root.name == "POST /api/v1/widgets/<int:id>/publish"
    assert sorted(job.name.split()[-1] for job in jobs()) == sorted(STEPS)
    sends = {span.span_id for span in spans if span.parent_span_id == root.span_id}
    assert all(job.parent_span_id in sends | {root.span_id} for job in jobs())
