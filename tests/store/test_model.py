"""Random sequences of everything that senders, workers and operators do, on the store and on its model."""

import itertools
import sys
import uuid
from dataclasses import dataclass, field, replace
from datetime import timedelta

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from mainline_jobs.model import NewJob, Outcome, Terms
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, control, sandbox, sending, workers
from tests.store.claiming import Claimer
from tests.store.model import FINISHED, FLEET_LIMITS, QUEUE_OF, TENANT_LIMITS, Job, Model

# No delay runs out by itself, and no test waits: `time_comes` ends one, and a rescue's limits are these two.
PASSED, FAR_OFF = timedelta(0), timedelta(hours=1)
TABLES = [
    "queue",
    "attempt",
    "worker",
    "paused",
    "dependency",
    "duplicate",
    "changed_key",
    "changed_parent",
    "was_done",
]

# A choice among whatever there is by then, which a strategy cannot know beforehand.
picks = st.integers(0, 29)
kinds = st.sampled_from("aabccd")
keys = st.sampled_from([None, None, None, "x", "x", "y"])
tenants = st.sampled_from([None, None, "s", "s", "t"])
rarely = st.sampled_from([False, False, False, True])
sends = st.tuples(kinds, st.integers(0, 2), rarely, keys, keys, st.lists(picks, max_size=2), rarely, tenants)
ending = st.sampled_from(["done", "done", "retry", "dead", "snoozed", "cancelled", "interrupted", "returned"])
endings = st.lists(st.tuples(ending, rarely, rarely), min_size=1, max_size=3)


def choose(items, pick):
    return list(items)[pick % len(items)] if items else None


@dataclass
class Group:
    me: workers.Identity
    claimer: Claimer
    epoch: int = 0
    member: bool = False
    held: list[tuple[str, int]] = field(default_factory=list)  # What it believes, also after its rescue.


class Store(RuleBasedStateMachine):
    def __init__(self, database, connection):
        super().__init__()
        self.database, self.connection = database, connection
        connection.query("; ".join(f"DELETE FROM dramatiq.{table}" for table in TABLES))
        self.model = Model()
        self.ids = (str(uuid.UUID(int=number)) for number in itertools.count(1))
        self.unsent = []  # Named as parents, and yet to be sent.
        self.groups = [
            Group(
                workers.Identity(name),
                Claimer(Queue(name, 3, limit, None, TENANT_LIMITS[name], fair), QUEUE_OF),
            )
            for name, limit in FLEET_LIMITS.items()
            for fair in (True, False)
        ]
        for group in self.groups:
            self.enter(group)

    def new_job(self, job):
        keys = (job.unique_key, job.concurrency_key, job.tenant)
        terms = Terms(FAR_OFF.seconds * job.delayed, None, *keys, sorted(job.parents))
        return NewJob(job.id, job.queue, job.kind, job.priority, job.message, terms if any(terms) else None)

    def write(self, jobs):
        new = [self.new_job(job) for job in jobs]
        if len(new) == 1:
            matches = sending.send_one(self.connection, new[0], 0.0, notify=False)
        else:
            matches = sending.send(self.connection, new, 0.0)
        assert matches == [match.message for job in jobs if (match := self.model.send(job))]

    def enter(self, group):
        group.epoch = workers.enter(
            self.connection, group.me, epoch=group.epoch, budget=3, routes={}, held=group.held
        )
        group.member = True
        self.model.take_back(group.me.id, "returned", group.held)

    def exchange(self, group, outcomes=()):
        return claims.trip(
            self.connection, claims.Request(group.me.id, group.epoch, group.me.queue), outcomes
        )

    def release(self):
        """The round trips that idle workers would make, each as soon as the last asks for it."""
        while sandbox.release(self.connection, list(FLEET_LIMITS) * 2):
            pass

    @initialize(batch=st.lists(sends, min_size=4, max_size=8))
    def backlog(self, batch):
        self.send(batch)

    @rule(batch=st.lists(sends, min_size=1, max_size=4))
    def send(self, batch):
        model, jobs = self.model, []
        for kind, priority, delayed, unique_key, concurrency_key, after, parent_is_unsent, tenant in batch:
            absorbed = [id for id, match in model.absorbed.items() if match in model.jobs]
            known = [*model.jobs, *absorbed, *sorted(model.pruned)]
            parents = {choose(known, pick) for pick in after if known}
            if parent_is_unsent and after:
                self.unsent.append(next(self.ids))
                parents.add(self.unsent[-1])
            jobs.append(
                Job(next(self.ids), kind, priority, delayed, unique_key, concurrency_key, parents, tenant)
            )
        self.write(jobs)

    @rule(kind=kinds)
    def send_awaited_parent(self, kind):
        if self.unsent:
            self.write([Job(self.unsent.pop(0), kind)])

    @rule(pick=picks, parent=st.integers(0, 3), cancelled_child=st.booleans())
    def send_again(self, pick, parent, cancelled_child):
        jobs = [job for job in self.model.jobs.values() if job.parents or not cancelled_child]
        if cancelled_child:
            self.change("cancel", jobs, pick)
        if job := choose(jobs, pick):
            self.release()  # Or whether its children had seen it done would be a matter of timing.
            older = [id for id in self.model.jobs if id < job.id]
            self.write([Job(job.id, job.kind, parents=set(older[parent:][:1]))])

    @rule(pick=picks)
    def time_comes(self, pick):
        if job := choose([job for job in self.model.jobs.values() if job.delayed], pick):
            self.connection.query("UPDATE dramatiq.queue SET run_at = now() WHERE message_id = %s", [job.id])
            job.delayed = False

    @rule(pick=picks, free=st.integers(0, 3), ahead=st.integers(0, 2), suspect_ok=st.booleans())
    def claim(self, pick, free, ahead, suspect_ok):
        model, group = self.model, choose(self.groups, pick)
        queue = group.me.queue
        ahead = 0 if FLEET_LIMITS[queue] else ahead  # No worker claims ahead under a fleet limit.
        self.release()
        trips = group.claimer.trips(self.connection, group.me.id, group.epoch, free, ahead, suspect_ok)
        for rows, request, report in trips:
            assert report["member"] == group.member
            claimable = model.claimable(queue) if group.member else []
            claimed = [model.jobs[row.id] for row in rows]
            room = model.room(queue, request.free)
            sql = "SELECT message_id::text FROM dramatiq.queue WHERE claim = %s AND ahead"
            went_ahead = {id for (id,) in self.connection.query(sql, [report["claim"]])} if rows else set()

            assert all(job in claimable for job in claimed), "claimed a job that had to wait"
            assert len({job.turn for job in claimed}) == len(claimed), "claimed two jobs with one key"
            assert len(claimed) - len(went_ahead) <= room, "claimed past the free threads or the fleet limit"
            assert len(went_ahead) <= ahead
            assert all(model.jobs[id].may_go_ahead for id in went_ahead)
            assert sum(job.suspect for job in claimed) <= request.suspect_ok
            for job, row in zip(claimed, rows, strict=True):
                assert (row.attempt, row.crashes, row.message) == (job.attempt, job.crashes, job.message)
                assert job in model.claimable(queue), "claimed past a tenant's limit"
                model.start(job, (group.me.id, report["claim"]), ahead=job.id in went_ahead)
                group.held.append((job.id, report["claim"]))
            free -= len(claimed) - len(went_ahead)
            left = [job for job in model.claimable(queue) if group.member and not job.suspect]
            assert all(
                job.priority <= other.priority
                for job in claimed
                for other in left
                if not other.concurrency_key
            )
        assert not (left and model.room(queue, free)), "left a job stranded"

    @rule(pick=picks, ends=endings, again=rarely)
    def end(self, pick, ends, again):
        if group := choose([group for group in self.groups if group.held], pick):
            self.report(group, ends, again)

    def report(self, group, ends, again=False):
        """Outcomes, also of claims that were rescued. With `again` the reply is lost, so they come twice."""
        outcomes, dropped = [], []
        for (id, claim), (ending, delayed, followed) in zip(group.held, ends, strict=False):
            follower = Job(next(self.ids), "c")
            followers = [self.new_job(follower)] if followed else []
            outcomes.append(Outcome(id, claim, ending, delay=FAR_OFF.seconds * delayed, followers=followers))
            if not self.model.settle(id, (group.me.id, claim), ending, delayed):
                dropped.append(id)
            elif followed:
                self.model.send(follower)
        assert sorted(self.exchange(group, outcomes=outcomes)[1]["dropped"]) == sorted(dropped)
        if not again:
            del group.held[: len(ends)]

    @rule(
        pick=picks,
        judging=st.booleans(),
        stale=st.booleans(),
        silent=rarely,
        connected=rarely,
        stopping=rarely,
    )
    def rescue(self, pick, judging, stale, silent, connected, stopping):
        group = choose(self.groups, pick)
        if stopping:
            workers.mark_stopping(self.connection, group.me)
        self.connection.query(
            "UPDATE dramatiq.worker SET sessions = %s, stopping = stopping AND %s, "
            "heartbeat_at = CASE WHEN id = %s THEN now() ELSE now() + interval '1 hour' END",
            ([self.connection.session if connected else 0], stopping, group.me.id),
        )
        limits = {"stale": PASSED if stale else FAR_OFF, "silent": PASSED if stale and silent else FAR_OFF}
        expected = {}
        if group.member and judging and stale and (silent or not connected):
            expected[group.me.id] = self.model.take_back(
                group.me.id, "interrupted" if stopping else "crashed"
            )
            group.member = False
        assert workers.rescue(self.connection, "judge", judging=judging, **limits) == expected

    @rule(pick=picks, times=st.integers(1, 3), free=st.integers(0, 2), successor=rarely, ends=endings)
    def crash_and_return(self, pick, times, free, successor, ends):
        """Chance alone seldom gets to three crashes, or to a late outcome for a job that runs again."""
        group = choose(self.groups, pick)
        for _ in range(times):
            self.enter(group)
            self.claim(pick, free, 2, suspect_ok=True)
            self.rescue(pick, judging=True, stale=True, silent=False, connected=False, stopping=False)
        self.enter(group)
        self.claim(pick ^ successor, 2, 0, suspect_ok=True)
        self.report(group, ends)

    @rule(pick=picks, lost=st.integers(0, 2))
    def reconnect(self, pick, lost):
        """The last claims' reply was `lost`, and a claim on the old connection may still arrive."""
        group = choose(self.groups, pick)
        old = replace(group)
        del group.held[max(len(group.held) - lost, 0) :]
        self.enter(group)
        [(rows, _, report)] = old.claimer.trips(self.connection, old.me.id, old.epoch, free=1)
        assert (rows, report["member"]) == ([], False)

    def change(self, action, jobs, pick):
        if job := choose(jobs, pick):
            changed = control.change(self.database, action, control.Filter(ids=[job.id]))
            assert changed == getattr(self.model, action)(job)

    @rule(pick=picks)
    def cancel(self, pick):
        self.change("cancel", self.model.jobs.values(), pick)

    @rule(pick=picks, any_job=rarely)
    def retry(self, pick, any_job):
        self.release()  # Until then, a delayed child whose parents are done counts as blocked.
        self.change(
            "retry", self.model.jobs.values() if any_job else self.model.having("dead", "cancelled"), pick
        )

    @rule(pick=picks)
    def discard(self, pick):
        self.change("discard", self.model.jobs.values(), pick)

    @rule(name=st.sampled_from(["a", "c", "open", "t"]))
    def pause_or_resume(self, name):
        self.model.paused ^= {name}
        scope = "kind" if name in QUEUE_OF else "queue" if name in FLEET_LIMITS else "tenant"
        control.set_paused(self.database, scope, name, name in self.model.paused)

    @rule(queue=st.sampled_from(list(FLEET_LIMITS)), cancelled_parent=st.none() | picks)
    def prune(self, queue, cancelled_parent):
        if cancelled_parent is not None:
            jobs = self.model.jobs.values()
            parents = [job for job in jobs if any(job.id in child.parents for child in jobs)]
            self.change("cancel", parents, cancelled_parent)
        self.release()  # A parent is kept until its children's queues have seen it done.
        workers.prune(self.connection, queue, PASSED, 1000)
        self.model.prune(queue)

    @invariant()
    def every_job_is_as_the_model_has_it(self):
        rows = self.connection.query(
            """
            SELECT id::text, CASE stored_state WHEN 'queued' THEN 'waiting' ELSE state END, queue, attempt,
                crashes, unique_key, CASE state WHEN 'running' THEN worker END
            FROM dramatiq.job
            """
        )
        assert {id: tuple(fields) for id, *fields in rows} == {
            id: (job.state, job.queue, job.attempt, job.crashes, job.unique_key, job.owner and job.owner[0])
            for id, job in self.model.jobs.items()
        }

    def teardown(self):
        """Whatever came before, healthy workers finish every job that does not wait for a parent."""
        if sys.exception():
            return
        for name in sorted(self.model.paused):
            self.pause_or_resume(name)
        while any(job.delayed for job in self.model.jobs.values()):
            self.time_comes(0)
        for group in self.groups:
            group.held.clear()
            self.enter(group)
        while any(job.state not in FINISHED and not job.parents for job in self.model.jobs.values()):
            assert sum(self.work_off(pick) for pick in (0, 2)), "left a job stranded"
        self.every_job_is_as_the_model_has_it()

    def work_off(self, pick):
        self.claim(pick, 20, 0, suspect_ok=True)
        claimed = len(self.groups[pick].held)
        self.report(self.groups[pick], [("done", False, False)] * claimed)
        return claimed


def test_store_does_as_its_model_whatever_the_order_of_events(database):
    quick = settings(
        max_examples=50,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with database.connect() as connection:
        connection.query("SET synchronous_commit = off")  # The server does not crash here.
        run_state_machine_as_test(lambda: Store(database, connection), settings=quick)
