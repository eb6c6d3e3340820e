"""A queue played second by second, which notes why it passes over each job. It uses none of the product."""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

SECONDS = 500
DURATIONS = {"scan": (8, 25), "export": (3, 10), "mail": (1, 2), "sync": (2, 6), "cron": (1, 1)}
TENANTS = {"export": ("acme", "acme", "globex"), "mail": ("acme", "globex", None)}


@dataclass(eq=False)
class Turn:
    """A job's wait, and the attempt that it led to."""

    ready: int
    started: int | None = None
    ended: int | None = None
    worker: str | None = None
    ending: str | None = None
    last_heard: int | None = None  # From its worker, if that was killed.
    refusals: list = field(default_factory=list)  # For each second, the causes and their parts of it.

    @property
    def waited_until(self):
        return self.ready + len(self.refusals)

    @cached_property
    def unchosen(self):
        """The seconds of its wait in which no pause applied."""
        return sum(not any(cause.endswith("_paused") for cause in causes) for causes in self.refusals)


@dataclass(eq=False)
class Job:
    kind: str
    tenant: str | None
    key: str | None
    takes: int
    turns: list

    @property
    def turn(self):
        return self.turns[-1]


@dataclass
class Worker:
    budget: int
    kinds: list
    alive: bool = True
    stopping: bool = False


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.jobs, self.waiting, self.running, self.starts = [], [], [], []
        self.workers, self.paused, self.rates = {}, set(), {}
        self.limits = {"fleet_limit": None, "tenant_limit": None}
        self.log = []  # What operators and workers did: the second, the deed, and its details.
        self.agenda = {}
        self.now = 0
        self.enter()
        events = [self.burst] * 5 + [self.pause, self.pause, self.limit, self.limit, self.rate, self.rate]
        events += [self.deploy, self.kill, self.cancel, self.resize]
        for event in events * 3:
            self.later(self.random.randrange(SECONDS - 60), event)
        while self.now < SECONDS:
            self.tick()
        self.cancel(everything=True)
        while self.running or self.agenda:
            self.tick()

    def later(self, seconds, deed, *details):
        self.agenda.setdefault(self.now + seconds, []).append((deed, details))

    def note(self, *entry):
        self.log.append((self.now, *entry))

    def tick(self):
        for job in list(self.running):
            if job.turn.started + job.takes <= self.now and self.workers[job.turn.worker].alive:
                self.end(job, "done")
        while self.now in self.agenda:
            for deed, details in self.agenda.pop(self.now):
                deed(*details)
        for job in list(self.waiting):
            if not self.refusal(job):
                job.turn.started = self.now
                job.turn.worker = next(name for name in self.able(job) if self.has_room(name))
                self.waiting.remove(job)
                self.running.append(job)
                self.starts.append((self.now, job))
        for job in self.waiting:
            job.turn.refusals.append(self.refusal(job))
        self.now += 1

    def able(self, job=None):
        return [
            name
            for name, worker in self.workers.items()
            if worker.alive and not worker.stopping and (job is None or job.kind in worker.kinds)
        ]

    def has_room(self, name):
        return sum(job.turn.worker == name for job in self.running) < self.workers[name].budget

    def over_rate(self, job, per_tenant):
        count, period = self.rates.get((job.kind, per_tenant), (1, 0))
        recent = [other for at, other in self.starts if at > self.now - period and other.kind == job.kind]
        return sum(not per_tenant or other.tenant == job.tenant for other in recent) >= count

    def refusal(self, job):
        able, fleet, most = self.able(job), self.limits["fleet_limit"], self.limits["tenant_limit"]
        rules = {
            "queue_paused": ("queue", "work") in self.paused,
            "kind_paused": ("kind", job.kind) in self.paused,
            "tenant_paused": ("tenant", job.tenant) in self.paused,
            "no_worker": not self.able(),
            "unknown_kind": not able,
            "key": job.key and any(other.key == job.key for other in self.running),
            "rate_limit": self.over_rate(job, False),
            "tenant_rate_limit": job.tenant and self.over_rate(job, True),
            "tenant_limit": job.tenant and most and sum(o.tenant == job.tenant for o in self.running) >= most,
        }
        if reason := next((reason for reason, holds in rules.items() if holds), None):
            return Counter({reason: 1})
        fleet_full = fleet and len(self.running) >= fleet
        if fleet_full and sum(self.workers[name].budget for name in able) > fleet:
            reason, holders = "fleet_limit", self.running
        elif not any(map(self.has_room, able)):
            reason, holders = "threads", [other for other in self.running if other.turn.worker in able]
        elif fleet_full:
            reason, holders = "fleet_limit", self.running
        else:
            return None
        parts = Counter()
        for other in holders:
            parts[f"{reason} {other.kind}"] += 1 / len(holders)
            if other.tenant:
                parts[f"{reason} {other.kind} {other.tenant}"] += 1 / len(holders)
        return parts

    def end(self, job, ending):
        job.turn.ended, job.turn.ending = self.now, ending
        self.running.remove(job)
        if ending != "done":
            job.turns.append(Turn(self.now))
            self.waiting.insert(0, job)

    def burst(self):
        kind = self.random.choice(list(DURATIONS))
        for _ in range(self.random.randint(4, 22)):
            tenant = self.random.choice(TENANTS.get(kind, [None]))
            key = self.random.choice("ab") if kind == "sync" else None
            job = Job(kind, tenant, key, self.random.randint(*DURATIONS[kind]), [Turn(self.now)])
            self.jobs.append(job)
            self.waiting.append(job)

    def pause(self):
        what = self.random.choice(
            [("queue", "work"), ("kind", self.random.choice(list(DURATIONS))), ("tenant", "acme")]
        )
        if what not in self.paused:
            self.paused.add(what)
            self.note("pause", *what)
            self.later(
                self.random.randint(5, 25), lambda: (self.paused.remove(what), self.note("resume", *what))
            )

    def limit(self):
        def set_to(value):
            self.limits[name] = value
            self.note("limit", name, value)

        name = self.random.choice(list(self.limits))
        set_to(self.random.randint(1, 2 if name == "tenant_limit" else 4))
        self.later(self.random.randint(20, 60), set_to, None)

    def rate(self):
        rule = self.random.choice([("mail", False), ("mail", True), ("cron", False), ("export", True)])
        if rule not in self.rates:
            self.rates[rule] = self.random.randint(1, 3), self.random.randint(4, 12)
            self.note("rate", *rule, *self.rates[rule])
            self.later(
                self.random.randint(60, 150), lambda: (self.rates.pop(rule), self.note("unrate", *rule))
            )

    def enter(self, forgetful=False):
        name = f"w{len(self.workers)}"
        self.workers[name] = Worker(self.random.randint(3, 6), list(DURATIONS)[forgetful:])
        self.note("enter", name, self.workers[name].budget, self.workers[name].kinds)
        if forgetful:
            self.later(self.random.randint(10, 30), self.enter)

    def leave(self, name, ending, last_heard):
        for job in [job for job in self.running if job.turn.worker == name]:
            job.turn.last_heard = last_heard
            self.end(job, ending)
        self.note("leave", name, last_heard)

    def deploy(self):
        for name in self.able():
            self.workers[name].stopping = True
            self.note("stop", name)
            self.later(4, self.leave, name, "interrupted", self.now + 4)
        self.later(self.random.randint(0, 12), self.enter, self.random.random() < 0.4)

    def kill(self):
        for name in self.able()[:1]:
            self.workers[name].alive = False
            self.later(self.random.randint(5, 15), self.leave, name, "crashed", self.now)
            self.later(self.random.randint(1, 20), self.enter)

    def resize(self):
        for name in self.able():
            self.workers[name].budget = self.random.randint(2, 7)
            self.note("resize", name, self.workers[name].budget)

    def cancel(self, everything=False):
        doomed = [job for job in self.waiting if everything or job.kind == self.waiting[0].kind]
        for job in doomed:
            self.waiting.remove(job)
        self.note("cancel", doomed)
