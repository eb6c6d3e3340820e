"""What the journals of one broker's jobs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from mainline_jobs.kinds import Kind
from mainline_jobs.model import Timings
from mainline_jobs.sending.sender import Sender
from mainline_jobs.steps.step_writer import StepWriter
from mainline_middleware.telemetry.tracing import configured_tracing


@dataclass
class Journals:
    """The sandbox sets `threaded`, `replaying` and `stubs`."""

    sender: Sender
    kinds: Mapping[str, Kind]
    timings: Timings
    threaded: bool = True
    replaying: bool = False  # Whether a job starts again from the top after each step.
    stubs: dict[str, Callable[..., object]] = field(default_factory=dict)
    writers: dict[str, StepWriter] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tracing = configured_tracing()

    def writer(self, queue: str) -> StepWriter | None:
        if not self.threaded:
            return None
        return self.writers.get(queue) or self.writers.setdefault(
            queue, StepWriter(self.sender.writer.shards.home, queue)
        )
