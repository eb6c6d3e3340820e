"""The values that pass between the broker and the store, and the product's limits and timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, NamedTuple

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 200
MAX_KEY_BYTES = 1000  # A key and its kind must fit in one index entry.
MAX_ERROR_BYTES = 16_000  # A stored error's text and traceback are cut to this.
MAX_STEPS = 100_000
ATTEMPTS = 25  # The default number, for a job and for a step that has its own retries.
# The message option that holds the id of the job whose step.call sent this one.
CALLER = "_caller"
# The option that lists the positions and keywords of the arguments to restore by their annotations.
TYPED = "typed_arguments"
# `dramatiq.send` puts this in that list. It stands for every argument whose annotation is not plain data.
EVERY_TYPED = "*"

STATES = ("scheduled", "blocked", "ready", "running", "retrying", "done", "dead", "cancelled")

# `group.run` gives this option to a completion callback. It holds the id of the app's own callback message
# and the ids of the group's members, and is removed before the message is stored.
MEMBERS = "_members"

# How a claim ends. SQL, the record of attempts and the docs use the same names.
Ending = Literal["done", "retry", "dead", "snoozed", "cancelled", "interrupted", "returned", "crashed"]


@dataclass(frozen=True)
class Timings:
    """The intervals that workers go by. The defaults suit most apps.

    Pass it as `Broker(timings=Timings(keep=timedelta(days=30)))`. Workers may differ: one takes another for
    dead by the longer `stale` and `silent` of the two.

    Attributes:
        poll: How often a worker asks which of its queues have work, in case a notification was lost. The
            default is 0.8 s.
        heartbeat: How often a worker reports that it is alive. The default is 0.8 s.
        stale: A worker with no database session is dead after this long without a heartbeat, and its jobs are
            rescued. The default is 4 s.
        silent: A worker is dead after this long without a heartbeat, even if it has a session. A frozen job
            is given up after as long. The default is 90 s.
        stuck: A job that is still running this long after its time limit is stuck. The default is 3 s.
        unhealthy: After this long with no progress, `/healthz` fails, and a frozen or silent worker gets a
            successor. The default is 10 s.
        keep: How long events are kept, and done and cancelled jobs unless their queue has its own `keep`. A
            result is kept for its `result_ttl` if that is longer. Dead jobs stay unless their queue has
            `keep_dead`. The default is 7 days.
    """

    poll: timedelta = timedelta(seconds=0.8)
    heartbeat: timedelta = timedelta(seconds=0.8)
    stale: timedelta = timedelta(seconds=4)
    silent: timedelta = timedelta(seconds=90)
    stuck: timedelta = timedelta(seconds=3)
    unhealthy: timedelta = timedelta(seconds=10)
    keep: timedelta = timedelta(days=7)


class JobOptions(NamedTuple):
    """The options of a send that the database acts on. The type `new_job` in SQL has the same fields."""

    delay: float = 0.0
    run_at: str | None = None
    unique_key: str | None = None
    concurrency_key: str | None = None
    tenant: str | None = None
    after: Sequence[str] = ()  # Its parents' ids.
    copy_of: str | None = None  # For a group's callback, the id of the message that it was copied from.
    cost: int | None = None
    idempotency_key: str | None = None
    at_most: float = 0.0  # A debounced send's longest wait. Its quiet period is `delay`.
    items: int | None = None  # How many items a send adds to its batch. The batch's longest wait is `delay`.
    batch_size: int | None = None
    min_version: int | None = None  # Set if an older release's workers would misread the job.


class NewJob(NamedTuple):
    id: str
    queue: str
    kind: str
    priority: int
    message: str
    options: JobOptions | None = None


@dataclass(frozen=True)
class Failure:
    type: str
    message: str
    traceback: str = ""


class Outcome(NamedTuple):
    """How a claim ended, with everything that must commit with it. Times are `perf_counter` values."""

    id: str
    claim: int
    ending: Ending
    started: float | None = None
    ended: float | None = None
    delay: float = 0.0
    message: str | None = None
    failure: Failure | None = None
    result: str | None = None
    result_ttl: float | None = None
    followers: Sequence[NewJob] = ()

    @property
    def plain(self) -> bool:
        """Whether the job is done, with nothing to store or send."""
        return self.ending == "done" and not (self.result or self.followers)

    @property
    def size(self) -> int:
        """About how many bytes it takes to store."""
        jobs = sum([len(job.message) for job in self.followers])
        failure = len(self.failure.message) + len(self.failure.traceback) if self.failure else 0
        return len(self.message or "") + len(self.result or "") + jobs + failure
