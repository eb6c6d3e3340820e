"""A span for each step that runs, linked to the signal or event that let the job go on."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context
from opentelemetry.trace import Link, get_current_span, set_span_in_context

from mainline_jobs.masking.run import RunMask
from mainline_jobs.store.steps import StepKey
from mainline_middleware.telemetry.tracing import Tracing, configured_tracing, mark_failed


def sender_context() -> str | None:
    """The current trace context, to store with a signal or an event."""
    carrier = (tracing := configured_tracing()) and tracing.inject(context.get_current())
    return json.dumps(carrier) if carrier else None


class Spans:
    def __init__(self, tracing: Tracing, job: str, secrets: RunMask) -> None:
        self._tracing = tracing
        self._job = job
        self._secrets = secrets
        self._links: list[Link] = []

    @contextmanager
    def around(self, key: StepKey) -> Iterator[None]:
        name = self._secrets.text(key.name, is_name=True)
        attributes: dict[str, str | int] = {
            "messaging.message.id": self._job,
            "step.name": name,
            "step.occurrence": key.occurrence,
            "step.sort": key.sort,
        }
        span = self._tracing.tracer().start_span(f"step {name}", attributes=attributes, links=self._links)
        token = context.attach(set_span_in_context(span))
        try:
            yield
        except Exception as error:
            mark_failed(span, error)
            raise
        finally:
            context.detach(token)
            span.end()

    def wait_ended(self, key: StepKey, sender: str | None) -> None:
        """Record a wait's span. It and the later steps link to the span that sent the signal or event."""
        if sender is not None:
            theirs = get_current_span(self._tracing.extract(json.loads(sender))).get_span_context()
            self._links = [Link(theirs)] if theirs.is_valid else []
        with self.around(key):
            pass
