"""The values that pass between the broker and the store, and the product's limits and timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, NamedTuple

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 200
MAX_KEY_BYTES = 1000  # With the kind, it must fit an index entry.
MAX_ERROR_BYTES = 16_000
MAX_STEPS = 100_000
ATTEMPTS = 25  # By default, for a job and for a step with retries of its own.
# The option that has the id of the job whose step.call sent this one, and which wants its result.
CALLER = "_caller"
# The option that lists the positions and keywords of the arguments to restore by their annotations.
TYPED = "typed_arguments"
EVERY_TYPED = "*"  # In that list, from a sender in SQL: each argument whose annotation is not plain data.

STATES = ("scheduled", "blocked", "ready", "running", "retrying", "done", "dead", "cancelled")

# The option that takes a group's callback from `group.run` to its terms: the id of its message, and those of
# the group's members. It is not stored.
MEMBERS = "_members"

# How a claim ends. SQL, the record of attempts and the docs use the same names.
Ending = Literal["done", "retry", "dead", "snoozed", "cancelled", "interrupted", "returned", "crashed"]


@dataclass(frozen=True)
class Timings:
    """Every interval that a worker goes by."""

    poll: timedelta = timedelta(seconds=0.8)  # The longest that a job waits when no notification comes.
    heartbeat: timedelta = timedelta(seconds=0.8)
    stale: timedelta = timedelta(seconds=4)  # Without a heartbeat or a session, a worker is dead.
    silent: timedelta = timedelta(seconds=90)  # Without a heartbeat, it is dead whatever its session.
    stuck: timedelta = timedelta(seconds=3)  # This far past its time limit, a job is stuck.
    unhealthy: timedelta = timedelta(seconds=10)  # Without an answer to a trip or poll, /healthz fails.
    keep: timedelta = timedelta(days=7)  # How long done and cancelled jobs are kept.


class Terms(NamedTuple):
    """What a send may ask for beyond running as soon as a thread is free."""

    delay: float = 0.0
    run_at: str | None = None
    unique_key: str | None = None
    concurrency_key: str | None = None
    tenant: str | None = None
    after: Sequence[str] = ()  # Its parents' ids.
    copy_of: str | None = None  # For a group's callback, the id of the message that it was copied from.
    cost: int | None = None
    idempotency_key: str | None = None
    at_most: float = 0.0  # For a debounced send, whose quiet period is `delay`: the longest wait.
    items: int | None = None  # For a send to a batch, whose longest wait is `delay`.
    batch_size: int | None = None
    min_version: int | None = None  # Set if an older release's workers would misread the job.


class NewJob(NamedTuple):
    id: str
    queue: str
    kind: str
    priority: int
    message: str
    terms: Terms | None = None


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
