"""The input and the output of `why` for one job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from mainline_jobs.insight.limits import TenantTurn
from mainline_jobs.insight.queues import QueueFacts
from mainline_jobs.store.reading.gathering import Gathering
from mainline_jobs.store.reading.jobs import AttemptRow, JobRow, Relative
from mainline_jobs.store.reading.step_waits import CancelState, OpenWait


@dataclass(frozen=True)
class Why:
    """Why a job or a queue waits. `why --help` describes the fields, which are public as JSON."""

    reason: str
    text: str
    fix: str | None = None  # What an operator could do about it.
    ahead: int | None = None
    starts_in: float | None = None
    waits_for: Sequence[str] = ()  # The ids of its parents, or of the job that has its key.
    stalled_by: Sequence[Relative] = ()  # The ancestors that are dead, cancelled or not sent yet.
    step: str | None = None  # The step that it waits in, or the first of several.
    signal: str | None = None  # The first of `signals`.
    signals: Sequence[str] = ()  # The signals that it waits for.
    events: Sequence[str] = ()
    retry_from: str | None = None  # The step whose final failure it died of.


@dataclass(frozen=True)
class JobFacts:
    """All that `explain_job` needs to know. `why_job` reads it from the database."""

    job: JobRow
    now: datetime
    queue: QueueFacts
    ahead: Mapping[str, int] = field(default_factory=dict)  # The jobs that would start first, by kind.
    last_attempt: AttemptRow | None = None
    parents: Sequence[Relative] = ()  # The first few parents that are not done.
    unmet_parents: int = 0
    stalled: Sequence[Relative] = ()  # Its ancestors, or its last call's jobs, that need an operator.
    # If an unsent ancestor is a later step of a pipeline, this maps its id to the step that is current.
    reached: Mapping[str, Relative] = field(default_factory=dict)
    key_holder: JobRow | None = None  # The job that has its key, or else one that will get it first.
    turn: TenantTurn | None = None
    tenant_paused: bool = False
    cost: int = 1
    waits: Sequence[OpenWait] = ()
    pending_signals: Sequence[str] = ()  # The names of the first signals that no step has taken.
    cancel_state: CancelState = field(default_factory=CancelState)
    gathering: Gathering | None = None  # If it is scheduled only because more sends may come.
    fatal_step: str | None = None  # The label of the step whose final failure it died of.
    kept_for: timedelta | None = None  # How long its queue keeps a job that has ended so, if it says.
