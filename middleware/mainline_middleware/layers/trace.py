"""The layer that makes a span for each attempt, and the hook that makes its parent span for each send."""

from typing import Any

from dramatiq import Broker, Message
from dramatiq.middleware import SkipMessage
from opentelemetry import context
from opentelemetry.trace import SpanKind, get_current_span, set_span_in_context

from ..job import Job, Proceed, current
from ..telemetry.tracing import Tracing, mark_failed

OPTION = "trace_context"


def trace(proceed: Proceed, tracing: Tracing) -> Proceed:
    def follow(job: Job) -> object:
        sender = tracing.extract(job._options.get(OPTION))
        attributes = _attributes("process", job.id, job.kind, job.queue) | {"job.attempt": job.attempt}
        span = tracing.tracer().start_span(f"process {job.kind}", sender, SpanKind.CONSUMER, attributes)
        job._span = span
        token = context.attach(set_span_in_context(span, sender))
        try:
            return proceed(job)
        except SkipMessage:
            span.set_attribute("job.ending", job.ending or "skipped")
            raise
        except BaseException as error:
            mark_failed(span, error)
            raise
        finally:
            context.detach(token)
            tracing.end(span)

    return follow


def trace_send(tracing: Tracing, broker: Broker, message: Message[Any], delay: int | None) -> None:
    """The `before_enqueue` hook."""
    job = current.get()
    in_span = get_current_span().get_span_context().is_valid
    if OPTION in message.options and (job.id == message.message_id if job else not in_span):
        return  # A retry, a snooze or a delayed message coming due stays under its first send.
    parent = context.get_current()
    if not in_span and job is not None and job._span is not None:
        # Pipeline steps and callbacks are sent by hooks, after the job's span has ended.
        parent = set_span_in_context(job._span, tracing.extract(job._options.get(OPTION)))
    queue = message.queue_name.removesuffix(".DQ")
    attributes = _attributes("send", message.message_id, message.actor_name, queue)
    span = tracing.tracer().start_span(f"send {message.actor_name}", parent, SpanKind.PRODUCER, attributes)
    message.options[OPTION] = tracing.inject(set_span_in_context(span, parent))
    # The span ends before the send does, because Dramatiq calls no hook after a send that fails.
    tracing.end(span)


def _attributes(operation: str, job_id: str, kind: str, queue: str) -> dict[str, str | int]:
    return {
        "messaging.system": "dramatiq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "messaging.message.id": job_id,
        "job.kind": kind,
    }
