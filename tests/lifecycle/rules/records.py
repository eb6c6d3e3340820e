"""What the rules remember of each job. It all comes from what was asked, what ran, and `dramatiq.job`."""

import itertools
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tests.lifecycle import app

FINISHED = ("done", "dead", "cancelled")
# The database's clock runs on a little within a move, and the workers' stands still.
SLACK = 0.1
NUMBERS = itertools.count()  # They tell apart the sends of one moment.


class Violation(AssertionError):
    """The product has broken one of its promises."""


def require(condition, job, breach):
    if not condition:
        raise Violation(f"{job} {breach}")


class Row(NamedTuple):
    id: str
    kind: str
    queue: str
    tenant: str | None
    state: str
    held: bool
    priority: int
    run_at: float
    scheduled_at: float
    attempt: int
    crashes: int
    worker: str | None
    ahead: bool
    renaming: bool  # Its kind is stopped for a rename, or it has yet to get the stored name.

    @property
    def phase(self):
        return self.state if self.state in (*FINISHED, "running") else "waiting"


ROWS = f"""
    SELECT id::text, rtrim(job.kind, '{app.FORMERLY}'), job.queue, job.tenant, job.state,
        job.hold IS NOT NULL, job.priority,
        date_part('epoch', job.run_at), date_part('epoch', job.scheduled_at), job.attempt, job.crashes,
        job.worker, stored.ahead,
        job.kind IN (SELECT name FROM dramatiq.kind_name WHERE NOT may_start)
    FROM dramatiq.job JOIN dramatiq.queue AS stored ON message_id = id ORDER BY id
"""


class Wait(NamedTuple):
    name: str
    seconds: float | None
    signals: list[str]
    event: str | None
    children: list[str]


@dataclass(eq=False)
class Signal:
    name: str
    payload: int
    sent_at: float
    taken_by: str | None = None


@dataclass(eq=False)
class Job:
    """One send. When a finished job's message is sent again, that is a new one."""

    message: dict
    origin: str  # send, follower, child or tick.
    sent_at: float
    phase: str = "unseen"  # Or waiting, running, done, dead or cancelled.
    row: Row | None = None  # The last that was seen.
    stored: bool = True
    ended_at: float = 0.0
    queue: str = ""
    attempt: int = 1
    crashes: int = 0
    has_crashed: bool = False
    owner: tuple | None = None  # The group and its claim's number.
    # It must not start before the first time, and time no longer holds it after the second.
    earliest: float = 0.0
    due: float = 0.0
    idle_since: float | None = None  # Since when nothing has kept it from starting.
    was_claimed: bool = False
    has_run: bool = False
    tick: float | None = None

    owed: bool = True  # A send that it stands for has committed since its last run began.
    has_key: bool = False  # Whether it must stand for any other send with its unique key.
    freed_key: bool = False  # Whether it did so until its claim.
    into: str | None = None  # The job that stands for it.
    absorbed: list["Job"] = field(default_factory=list)
    deadline: float | None = None  # If it is debounced, the latest that it is due.
    sends: list[tuple] = field(default_factory=list)  # If it is a batch, when each was made, and its items.

    parents: list[str] = field(default_factory=list)
    seen_done: set[str] = field(default_factory=set)  # Its parents that have been done while it waited.
    excused: set[str] = field(default_factory=set)  # Those that were discarded.
    may_be_excused: set[str] = field(default_factory=set)  # Those that were, before it was committed.

    flagged: bool = False  # Cancelled while it runs.
    cancelling: bool = False  # Cancelled, with steps.
    claimed_after_cancel: bool = False
    compensates: bool = False
    may_cancel: bool = False  # Along with its caller or its parent.
    must_cancel: bool = False
    may_return: bool = False  # Its caller has been retried.
    forced: bool = False

    stepped: bool = False
    interrupted: bool = False  # By a cancel, and not at a step.
    wait: Wait | None = None
    deadlines: dict[str, list[float]] = field(default_factory=dict)  # The least and the most that each is.
    seen: dict[str, object] = field(default_factory=dict)
    timed_out: dict[str, bool] = field(default_factory=dict)
    signals: list[Signal] = field(default_factory=list)
    children: dict[str, "Job"] = field(default_factory=dict)
    endings: set[str] = field(default_factory=set)

    def __post_init__(self):
        self.id, self.kind = self.message["message_id"], self.message["actor_name"].rstrip(app.FORMERLY)
        self.options = options = self.message["options"]
        self.queue = options.get("queue") or self.message["queue_name"]
        self.label = label_of(self.message)
        self.parents = [_id_of(parent) for parent in options.get("after", ())]
        self.unique = unique_of(self.kind, options)
        self.turn = (self.kind, options["concurrency_key"]) if "concurrency_key" in options else None
        self.once = (self.kind, options["idempotency_key"]) if "idempotency_key" in options else None
        self.last_sent = (self.sent_at, self.message.get("number", 0))
        self.has_key = self.unique is not None
        self.due = self.sent_at + options.get("delay", 0) / 1000
        self.earliest = self.due if "delay" in options else 0.0
        if "run_at" in options:
            self.earliest = self.due = datetime.fromisoformat(options["run_at"]).timestamp()
        if "debounce" in options:
            self.due, self.deadline = (self.sent_at + span / 1000 for span in options["debounce"])
            self.earliest = self.due
        if self.kind == "bulk":
            self.unique = tuple(map(options.get, ("queue", "tenant", "concurrency_key")))
            self.unique += (options.get("priority", 0),)
            self.sends = [(self.last_sent, self.message["args"][0])]
            self.earliest = self.due = self.sent_at + app.BATCH_WAIT

    @property
    def items(self):
        return [item for _, items in self.sends for item in items]

    def end(self, phase, now):
        self.phase, self.ended_at, self.wait = phase, now, None
        self.has_key = self.must_cancel = False
        self.idle_since = None
        self.endings.add(phase)

    def expired(self, now):
        age = now - self.message["message_timestamp"] / 1000
        return age >= self.options.get("max_age", float("inf")) / 1000 - SLACK

    def descendants(self):
        for child in self.children.values():
            yield child
            yield from child.descendants()

    def __str__(self):
        return self.label if self.tick is None else f"{self.label}@{self.tick % 1000:g}"


def unique_of(kind, options):
    """What the sends that may be merged by a unique key have in common."""
    return (kind, options.get("tenant"), options["unique_key"]) if "unique_key" in options else None


def label_of(message):
    if (kind := message["actor_name"].rstrip(app.FORMERLY)) in ("callback", "tick"):
        return kind
    return message["args"][0][0] if kind == "bulk" else message["args"][0]


def _id_of(parent):
    """As it is given, as a pipeline holds it, or as it is stored."""
    if isinstance(parent, dict):
        return parent["message_id"]
    return parent[0] if isinstance(parent, list) else parent.message_id


class Records:
    def __init__(self, clock):
        self.clock = clock
        self._before_step = 0.0
        self.jobs = {}
        self.rows = {}
        self.pause_ends = {}
        self.own_limits = {}  # By queue and tenant.
        self.discarded = set()
        self.events = {}  # Each one's payloads, with when they were committed.
        self.starts = []  # Each start's kind, tenant and time, and how far the clock had been set back.
        self.spent = []  # Each start's kind, cost and time, and how far the clock had been set back.
        self.asking = {}  # When a job of each queue, kind and cost last waited under a rate.
        self.groups = []
        # Some transaction other than a sender's is open, so that rows may be locked.
        self.contended = False

    def step_clock_back(self, seconds):
        """A time that had come stays come."""
        for job in self.jobs.values():
            job.earliest = job.earliest if job.earliest > self.clock.now + SLACK else 0.0
        self.pause_ends = {target: self.pause_ends[target] for target in self.paused}
        self._before_step = self.latest
        self.clock.step_back(seconds)

    @property
    def latest(self):
        """The latest time that the database's clock has shown."""
        return max(self.clock.now, self._before_step)

    def live(self, *phases):
        return [job for job in self.jobs.values() if job.stored and (not phases or job.phase in phases)]

    def resolve(self, id):
        """The job that stands for a send, or None if it has not been committed."""
        job = self.jobs.get(id)
        return self.resolve(job.into) if job and job.into else job

    @property
    def paused(self):
        return {target for target, end in self.pause_ends.items() if end > self.clock.now}

    def is_paused(self, job):
        return bool({("queue", job.queue), ("kind", job.kind), ("tenant", job.row.tenant)} & self.paused)

    def is_done(self, id):
        return (job := self.resolve(id)) is not None and job.phase == "done"

    def leads_back(self, parent, child):
        """Whether a parent is the child, or waits for it. Only a fold by a unique key brings that about."""
        ancestors, pending = set(), [parent]
        while pending:
            if (job := self.resolve(pending.pop())) and job not in ancestors:
                ancestors.add(job)
                pending += job.parents
        return child in ancestors
