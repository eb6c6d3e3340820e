"""The fair order: its statement against a naive reading of the rules, and the real claim against both."""

import itertools
import random
import uuid
from collections import Counter

import pytest

from mainline_jobs.fairness import NEWCOMERS, FairOrder, Lane
from mainline_jobs.model import JobOptions, NewJob, Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, sending, workers
from mainline_jobs.worker.claiming import tuning
from tests.store.claiming import Claimer

KINDS = "abc"


class Rules:
    """A job is its number, kind, priority and tenant. A lane is the last three."""

    def __init__(self, fair=True):
        self.fair = fair
        self.waiting, self.running = [], []
        self.served = {}
        self.clock = itertools.count()

    def start_next(self):
        urgent = min(priority for _, _, priority, _ in self.waiting)
        jobs = [job for job in self.waiting if job[2] == urgent]
        if self.fair:
            by_kind = Counter(kind for _, kind, _, _ in self.running)
            by_tenant = Counter((kind, tenant) for _, kind, _, tenant in self.running)
            kind = min(jobs, key=lambda job: (by_kind[job[1]], self.served.get(job[1], -1)))[1]
            jobs = [job for job in jobs if job[1] == kind]
            jobs = [min(jobs, key=lambda job: (by_tenant[kind, job[3]], self.served.get(job[1:], -1)))]
        self.waiting.remove(job := jobs[0])
        self.running.append(job)
        self.served[job[1]] = self.served[job[1:]] = next(self.clock)
        return job


def events(seed, tenants):
    """Each as the jobs to send, a choice of running jobs to end, and how many threads are then free."""
    choose, numbers = random.Random(seed), itertools.count(1)
    for _ in range(60):
        lane = (choose.choice(KINDS), choose.choice([0, 0, 0, 1]), choose.choice(tenants))
        sends = [(next(numbers), *lane) for _ in range(choose.choice([0, 1, 1, 2, 8]))]
        yield sends, lambda running: choose.sample(running, min(len(running), choose.randrange(3)))


@pytest.mark.parametrize("seed", range(30))
def test_the_fair_order_gives_out_threads_as_the_rules_say(seed):
    rules, shares, known = Rules(), FairOrder(), {}
    for sends, ending in events(seed, ["", "s", "t", "u"]):
        for job in sends:
            rules.waiting.append(job)
            lane = known.setdefault(job[1:], Lane(*job[1:], head=job[0]))
            shares.add(lane)
        for job in ending(rules.running):
            rules.running.remove(job)
        while rules.waiting and len(rules.running) < 5:
            by_kind = Counter(job[1] for job in rules.running)
            lane = next(shares.turns(by_kind, Counter((job[1], job[3]) for job in rules.running)))
            assert lane is known[rules.start_next()[1:]]
            shares.serve(lane)
            if not any(known[job[1:]] is lane for job in rules.waiting):
                shares.remove(lane)


def test_a_stream_of_new_tenants_does_not_starve_one_that_has_been_served():
    shares, regular, turns = FairOrder(), Lane("a", 0, "regular", head=0), []
    shares.add(regular)
    for n in range(5 * NEWCOMERS):
        shares.add(Lane("a", 0, f"new {n}", head=n + 1))
        shares.serve(lane := next(shares.turns({}, {})))
        if lane is regular:
            turns.append(n)
        else:
            shares.remove(lane)
    assert len(turns) == 3
    assert turns[1] > NEWCOMERS


class Group:
    def __init__(self, connection, fair=True, budget=5):
        self.connection, self.budget = connection, budget
        self.me = workers.Identity("work")
        self.epoch = workers.enter(connection, self.me, epoch=0, budget=budget, routes={})
        self.claimer = Claimer(Queue("work", budget, fair=fair), KINDS)
        self.held = {}

    def claim(self, free, afresh=True):
        held = [row for row, _ in self.held.values()]
        started = []
        trips = self.claimer.trips(self.connection, self.me.id, self.epoch, free, held=held, afresh=afresh)
        for rows, _, report in trips:
            for row in rows:
                started.append((uuid.UUID(row.id).int, row.kind, row.priority, row.tenant))
                self.held[started[-1]] = (row, report["claim"])
        return started

    def end(self, jobs):
        outcomes = [Outcome(row.id, claim, "done") for row, claim in map(self.held.pop, jobs)]
        claims.trip(self.connection, claims.Request(self.me.id, self.epoch, "work"), outcomes)


def send(connection, jobs):
    new = [
        NewJob(str(uuid.UUID(int=n)), "work", kind, priority, "{}", JobOptions(tenant=tenant or None))
        for n, kind, priority, tenant in jobs
    ]
    if new:
        sending.send(connection, new, 0.0)


@pytest.mark.parametrize("fair", [True, False])
def test_the_real_claim_starts_jobs_in_the_order_of_the_rules(database, fair):
    with database.connect() as connection:
        for seed in range(8):
            connection.query("DELETE FROM dramatiq.queue")
            rules, group = Rules(fair), Group(connection, fair)
            for sends, ending in events(seed, ["", "s", "t", "u"]):
                send(connection, sends)
                rules.waiting += sends
                group.end(ended := ending(rules.running))
                rules.running = [job for job in rules.running if job not in ended]
                while rules.waiting and len(rules.running) < 5:
                    assert group.claim(1) == [rules.start_next()], f"seed {seed}"


@pytest.mark.parametrize("fair", [True, False])
def test_a_claim_for_many_threads_starts_the_same_jobs_as_claims_for_one(database, fair):
    with database.connect() as connection:
        for seed in range(20):
            connection.query("DELETE FROM dramatiq.queue")
            rules, group = Rules(fair), Group(connection, fair, budget=40)
            rules.waiting = [job for sends, _ in events(seed, ["", "s", "t"]) for job in sends]
            send(connection, rules.waiting)
            started, expected = group.claim(40), [rules.start_next() for _ in range(40)]
            if fair:  # A thread that is left over may go to either of two that hold as many.
                for part in (slice(1, 2), slice(1, 4)):
                    got, wanted = (Counter(job[part] for job in jobs) for jobs in (started, expected))
                    assert all(abs(got[key] - wanted[key]) <= 1 for key in got | wanted), f"seed {seed}"
            else:
                assert sorted(started) == sorted(expected)


def test_threads_held_on_other_workers_count(database):
    with database.connect() as connection:
        first, second = Group(connection), Group(connection)
        send(connection, [(n, "a", 0, "s") for n in range(1, 20)])
        assert len(first.claim(4)) == 4
        send(connection, [(n, "a", 0, "t") for n in range(20, 40)])
        assert Counter(job[3] for job in second.claim(6)) == {"t": 5, "s": 1}


@pytest.mark.parametrize("most", [16_384, 64])
def test_in_a_crowd_the_tenants_take_turns_even_if_they_do_not_all_fit_in_memory(database, monkeypatch, most):
    monkeypatch.setattr(tuning, "PAGE", 32)
    monkeypatch.setattr(tuning, "MOST_LANES", most)
    with database.connect() as connection:
        send(connection, [(n + 1, "a", 0, f"t{n // 4}") for n in range(1200)])
        send(connection, [(2000, "a", 1, "less urgent")])
        group, order = Group(connection), []
        while started := group.claim(5):
            group.end(started)
            order += [job[3] for job in started]
    assert len(order) == 1201
    assert order[-1] == "less urgent"
    # Where they do not fit, the few that every survey sees have an extra turn for each batch.
    assert len(set(order[: 300 if most > 300 else 600])) == 300


def test_a_queue_that_is_not_fair_keeps_a_crowd_in_the_order_of_arrival(database, monkeypatch):
    monkeypatch.setattr(tuning, "PAGE", 32)
    choose = random.Random(1)
    jobs = [(n + 1, choose.choice(KINDS), 0, f"t{choose.randrange(150)}") for n in range(600)]
    with database.connect() as connection:
        send(connection, jobs)
        group, order = Group(connection, fair=False), []
        while started := group.claim(5):
            group.end(started)
            order += started
    assert order == jobs


@pytest.mark.parametrize("backlog", [0, 5, 10])
def test_a_queue_that_is_not_fair_starts_a_burst_from_its_first_job(database, backlog):
    """The latest arrivals show only the end of the burst."""
    tenants = ["regular"] * backlog + random.Random(1).sample(range(700), 700) + ["regular"] * 300
    jobs = [(n + 1, "a", 0, f"t{tenant}") for n, tenant in enumerate(tenants)]
    with database.connect() as connection:
        send(connection, jobs[:backlog])
        group = Group(connection, fair=False)
        group.end(order := group.claim(5))
        send(connection, jobs[backlog:])
        while started := group.claim(5, afresh=False):
            group.end(started)
            order += started
    assert order == jobs


@pytest.mark.parametrize("earlier_lanes", [0, NEWCOMERS - 1, NEWCOMERS, 3 * NEWCOMERS])
def test_a_kind_that_has_just_had_a_turn_loses_a_tie_however_many_lanes_came_before(earlier_lanes):
    order = FairOrder()
    for n in range(earlier_lanes):
        order.add(lane := Lane("earlier", 0, str(n), 0))
        order.serve(next(order.turns({}, {})))
        order.remove(lane)
    for kind in "ab":
        order.add(Lane(kind, 0, "", 1))
    for _ in "ab":
        order.serve(next(order.turns({}, {})))
    turns = order.turns({"b": 1}, {("b", ""): 1})
    assert [next(turns).kind for _ in range(4)] == ["a", "b", "a", "b"]
