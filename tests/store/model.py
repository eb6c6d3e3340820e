"""What the store should do, with no database, no locks and no lazy release of held jobs."""

from collections import Counter
from dataclasses import dataclass, field

QUEUE_OF = {"a": "capped", "b": "capped", "c": "open", "d": "open"}
FLEET_LIMITS = {"capped": 2, "open": None}
TENANT_LIMITS = {"capped": None, "open": 2}
FINISHED = ("done", "dead", "cancelled")


@dataclass
class Job:
    id: str
    kind: str
    priority: int = 0
    delayed: bool = False
    unique_key: str | None = None
    concurrency_key: str | None = None
    parents: set[str] = field(default_factory=set)  # Those that are not done yet.
    tenant: str | None = None
    started: bool = False
    freed_key: str | None = None
    state: str = "waiting"
    attempt: int = 1
    crashes: int = 0
    owner: tuple[str, int] | None = None  # The worker and its claim.
    flagged: bool = False  # Cancelled while it runs.
    ahead: bool = False
    never_ahead: bool = False

    @property
    def queue(self):
        return QUEUE_OF[self.kind]

    @property
    def message(self):
        """Text that jsonb would reorder, rewrite or refuse."""
        return f'{{"z": 1e22,  "id": "{self.id}", "a": "\\u0000"}}'

    @property
    def turn(self):
        """Jobs that share this run one at a time."""
        return (self.kind, self.concurrency_key) if self.concurrency_key else self.id

    @property
    def suspect(self):
        return self.crashes == 2

    @property
    def may_go_ahead(self):
        return not self.never_ahead


class Model:
    def __init__(self):
        self.jobs = {}
        self.absorbed = {}  # A send that matched a unique key, and the job that it matched.
        self.pruned = set()
        self.paused = set()

    def having(self, *states):
        return [job for job in self.jobs.values() if job.state in states]

    def send(self, job):
        """Returns the waiting job that has its unique key, if there is one."""
        if job.id in self.jobs and self.jobs[job.id].state not in FINISHED:
            return None
        self.jobs.pop(job.id, None)
        for match in self.jobs.values():
            if job.unique_key and (match.kind, match.unique_key) == (job.kind, job.unique_key):
                self.absorbed[job.id] = match.id
                match.priority = min(match.priority, job.priority)
                match.delayed &= job.delayed
                return match
        parents = {self.absorbed.get(parent, parent) for parent in job.parents}
        job.parents = parents - (self.pruned - self.jobs.keys()) - {done.id for done in self.having("done")}
        self.jobs[job.id] = job
        return None

    def claimable(self, queue):
        taken = {job.turn for job in self.having("running")}
        tenants = Counter(job.tenant for job in self.having("running") if job.queue == queue and job.tenant)
        return [
            job
            for job in self.having("waiting")
            if job.queue == queue
            and not (
                job.delayed or job.parents or job.turn in taken or {queue, job.kind, job.tenant} & self.paused
            )
            and tenants[job.tenant] < (TENANT_LIMITS[queue] or 100)
        ]

    def room(self, queue, free):
        if FLEET_LIMITS[queue] is None:
            return free
        return min(free, FLEET_LIMITS[queue] - sum(job.queue == queue for job in self.having("running")))

    def start(self, job, owner, ahead):
        job.state, job.owner, job.ahead = "running", owner, ahead
        job.unique_key, job.freed_key = None, job.unique_key

    def settle(self, id, owner, ending, delayed=False):
        """Returns whether the outcome counts."""
        job = self.jobs.get(id)
        if job is None or job.owner != owner:
            return False
        if ending == "crashed":
            job.crashes += not job.ahead
            ending = "dead" if job.crashes == 4 else ending
        elif ending in ("retry", "snoozed"):
            job.crashes = 0
        if job.flagged and ending != "done":
            ending = "cancelled"
        job.owner, job.flagged, job.started = None, False, ending != "returned"
        job.state = ending if ending in FINISHED else "waiting"
        job.attempt += ending == "retry"
        job.delayed = delayed and ending in ("retry", "snoozed")
        job.never_ahead |= ending == "crashed"
        if ending == "returned" and not any(
            (j.kind, j.unique_key) == (job.kind, job.freed_key) for j in self.jobs.values()
        ):
            job.unique_key = job.freed_key
        if ending == "done":
            for child in self.jobs.values():
                child.parents.discard(id)
        return True

    def take_back(self, worker, ending, kept=()):
        lost = [j for j in self.having("running") if j.owner[0] == worker and (j.id, j.owner[1]) not in kept]
        return sum(self.settle(job.id, job.owner, ending) for job in lost)

    def cancel(self, job):
        if job.state == "running":
            job.flagged = True
        elif job.state == "waiting":
            job.state, job.unique_key = "cancelled", None
            job.delayed &= not job.started
        else:
            return False
        return True

    def retry(self, job):
        # A blocked job waits for its parents, whatever its time.
        if job.state not in ("dead", "cancelled") and (not job.delayed or job.parents):
            return False
        job.attempt += job.state == "dead"
        job.delayed &= job.state == "cancelled"
        job.state, job.crashes = "waiting", 0
        return True

    def discard(self, job):
        if job.state == "running":
            return False
        for child in self.jobs.values():
            if job.id in child.parents:
                child.parents.remove(job.id)
                self.cancel(child)
        if self.jobs.pop(job.id).state == "done":
            self.pruned.add(job.id)
        return True

    def prune(self, queue):
        awaited = {parent for job in self.jobs.values() for parent in job.parents}
        for job in self.having("done"):
            self.pruned.add(self.jobs.pop(job.id).id)
        for job in self.having("cancelled"):
            if job.queue == queue and job.id not in awaited:
                del self.jobs[job.id]
        self.absorbed = {id: match for id, match in self.absorbed.items() if match in self.jobs}
