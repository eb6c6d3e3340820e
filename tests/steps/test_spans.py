import json


def test_each_step_that_runs_has_a_span_linked_to_its_signal(app):
    app.write(
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from mainline_jobs import step

        provider, spans = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)
        registry.add_queue("work", budget=1)
        registry.add_kind("job", queue="work")

        @actor
        async def job():
            try:
                await step.arun("failing", int, "x")
            except ValueError:
                await step.await_for("signal")
            await asyncio.to_thread(step.run, "ship", int)
            await step.await_for_event("event")
        """
    )
    printed = app.python(
        """
        from mainline_jobs.testing import open_sandbox

        with open_sandbox(broker, os.environ["DATABASE_URL"]) as sandbox:
            message = job.send()
            sandbox.drain()
            with trace.get_tracer("web").start_as_current_span("approve"):
                broker.signal(message, "signal")
            with trace.get_tracer("web").start_as_current_span("webhook"):
                broker.set_event("event")
            sandbox.drain()
        names = {span.context.span_id: span.name for span in spans.get_finished_spans()}
        print(json.dumps([
            (span.name, names[span.parent.span_id], span.status.is_ok,
             [names[link.context.span_id] for link in span.links])
            for span in spans.get_finished_spans() if span.name.startswith("step")
        ]))
        """,
        OTEL_TRACES_EXPORTER="console",
    )
    assert json.loads(printed) == [
        ["step failing", "process job", False, []],
        ["step signal", "process job", True, ["approve"]],
        ["step ship", "process job", True, ["approve"]],
        ["step event", "process job", True, ["webhook"]],
    ]
