"""What the journals of one broker's jobs share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mainline_jobs.model import Timings
from mainline_jobs.names import Kinds
from mainline_jobs.sending.sender import Sender
from mainline_jobs.steps.step_writer import StepWriter
from mainline_middleware.telemetry.tracing import configured_tracing


@dataclass
class Journals:
    """One for each broker. The test sandbox overrides `threaded`, `replaying` and `stubs`."""

    sender: Sender
    kinds: Kinds
    timings: Timings
    threaded: bool = True
    replaying: bool = False  # Whether a job starts again from the top after each step.
    stubs: dict[str, Callable[..., object]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tracing = configured_tracing()
        self._writer = StepWriter(self.sender.writer.shards.home)

    @property
    def writer(self) -> StepWriter | None:
        return self._writer if self.threaded else None
