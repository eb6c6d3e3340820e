import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import dramatiq
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mainline_middleware import Chain, TelemetryError

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture
def collector():
    """A loopback OTLP receiver: its address, and the spans that it was sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.dramatiq
def test_without_an_endpoint_messages_carry_nothing_and_there_is_no_enqueue_hook(app):
    assert app.actor(print).send().options == {}
    assert app.chain.before_enqueue.__func__ is dramatiq.Middleware.before_enqueue


@pytest.mark.dramatiq
@pytest.mark.parametrize("gevent", [False, True])
def test_one_trace_runs_from_the_request_through_retries_steps_and_callbacks(script, collector, gevent):
    endpoint, spans = collector
    done = script(
        f"""
        import flask, logging
        from opentelemetry import trace

        logging.basicConfig()
        app, web = App(), flask.Flask("shop")
        web.wsgi_app = HttpMetrics(web.wsgi_app)

        @app.actor(max_retries=1, min_backoff=1)
        def first():
            assert current_job().attempt == 2

        @app.actor(on_success="callback")
        async def second(_):
            return f"{{trace.get_current_span().get_span_context().trace_id:032x}}"

        @app.actor
        def callback(message, result): ...

        @web.post("/widgets/<int:id>")
        def publish(id):
            dramatiq.pipeline([first.message(), second.message()], broker=app.broker).run()
            return ""

        headers = {{"traceparent": "00-{TRACE_ID}-b7ad6b7169203331-01"}}
        web.test_client().post("/widgets/7", headers=headers).close()
        app.settle(4)
        flush_traces(PATIENCE)
        app.stop()
        assert "{TRACE_ID}" in app.outcomes.results
        """,
        gevent=gevent,
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
    )
    names = {span.span_id: span.name for span in spans}
    assert {span.trace_id.hex() for span in spans} == {TRACE_ID}
    assert sorted((span.name, names.get(span.parent_span_id, "caller")) for span in spans) == [
        ("POST /widgets/<int:id>", "caller"),
        ("process callback", "send callback"),
        ("process first", "send first"),
        ("process first", "send first"),
        ("process second", "send second"),
        ("send callback", "process second"),
        ("send first", "POST /widgets/<int:id>"),
        ("send second", "process first"),
    ]
    assert [span.name for span in spans if span.status.code == span.status.STATUS_CODE_ERROR] == [
        "process first"
    ]
    assert f"attempt=1 trace_id={TRACE_ID}" in done.stderr
    said = {span.name: {each.key: each.value.string_value for each in span.attributes} for span in spans}
    assert said["POST /widgets/<int:id>"].items() >= {"url.path": "/widgets/7", "url.scheme": "http"}.items()
    for operation in ("send", "process"):
        assert said[f"{operation} first"]["messaging.operation.name"] == operation


def test_an_asgi_request_is_the_parent_of_what_it_sends(script, collector):
    endpoint, spans = collector
    script(
        f"""
        from starlette.applications import Starlette
        from starlette.responses import Response
        from starlette.routing import Route
        from starlette.testclient import TestClient

        work = App().actor(print)
        web = Starlette(routes=[Route("/widgets/{{id}}", lambda request: Response(work.send().message_id))])
        headers = {{"traceparent": "00-{TRACE_ID}-b7ad6b7169203331-01"}}
        TestClient(AsgiMetrics(web)).get("https://shop.test/widgets/7?key=hunter2", headers=headers)
        flush_traces(PATIENCE)
        """,
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
    )
    send, request = spans
    assert (request.name, request.trace_id.hex()) == ("GET /widgets/{id}", TRACE_ID)
    assert send.parent_span_id == request.span_id
    said = {each.key: each.value.string_value for each in request.attributes}
    assert (said["url.path"], said["url.scheme"]) == ("/widgets/7", "https")


@pytest.mark.parametrize(
    ("exporters", "printed", "exported"),
    [
        ("console", True, False),
        ("NONE", False, False),
        ("zipkin", False, False),
        ("Console, otlp", True, True),
    ],
)
def test_spans_go_only_to_the_exporters_that_are_named(script, collector, exporters, printed, exported):
    endpoint, spans = collector
    done = script(
        "App().actor(print).send(); flush_traces(PATIENCE)",
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
        OTEL_TRACES_EXPORTER=exporters,
    )
    assert ("send print" in done.stdout, bool(spans)) == (printed, exported)
    assert ("gets no spans" in done.stderr) == (exporters == "zipkin")


def test_spans_go_to_an_apps_provider_once_it_has_one_and_the_earlier_ones_leave_at_exit(script, collector):
    endpoint, spans = collector
    script(
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        app = App()
        work = app.actor(lambda: 7, actor_name="work")
        work.send()
        provider, theirs = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(theirs))
        trace.set_tracer_provider(provider)
        for malformed in ("text", {"traceparent": 5}):
            job = app.job(work)
            job.message.options["trace_context"] = malformed
            assert app.run(job) == 7
        assert [span.name for span in theirs.get_finished_spans()] == ["process work"] * 2
        """,
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{endpoint}/v1/traces",
    )
    assert [span.name for span in spans] == ["send work"]


@pytest.mark.parametrize("collector_is", ["down", "silent"])
def test_a_dead_collector_holds_up_neither_jobs_nor_exit(script, collector_is):
    """The exporter is told to keep trying for an hour, so an exit that waited for it would never come."""
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if collector_is == "silent":
            dead.listen()
        script(
            """
            app = App()
            app.actor(lambda: None, actor_name="work").send()
            app.settle(1)
            assert app.count(status="ok") == 1
            app.stop()
            """,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{dead.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
        )


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("PROTOCOL", "grpc", "http/protobuf"), ("ENDPOINT", "user:hunter2@127.0.0.1", "not an HTTP URL")],
)
def test_a_setting_that_cannot_work_is_an_error_when_the_chain_is_made(
    monkeypatch, collector, name, value, advice
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    with pytest.raises(TelemetryError, match=advice) as raised:
        Chain()
    assert "hunter2" not in str(raised.value)
