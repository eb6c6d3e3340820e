"""Claiming as a group does, with no threads and no waiting."""

from types import SimpleNamespace

from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, workers
from mainline_jobs.worker.claiming.planner import Planner


class Claimer:
    def __init__(self, queue, kinds):
        self.queue = queue
        actor = SimpleNamespace(queue_name=queue.name)
        kinds = {name: SimpleNamespace(name=name, priority=0, rates=[], actor=actor) for name in kinds}
        self.planner = Planner(queue, kinds)
        self.now = 0.0

    def trips(self, connection, worker, epoch, free, ahead=0, suspect_ok=True, held=(), afresh=True):
        """Each trip's rows, request and report, until the threads are taken or nothing more can start."""
        if afresh:
            self.now += 1000  # Every look is due.
            self.planner.start_over()
        held = list(held)
        for _ in range(1000):
            bare = claims.Request(worker, epoch, self.queue.name, free, ahead, suspect_ok)
            request = self.planner.request(bare, held, self.queue.budget, self.now)
            rows, report = claims.trip(connection, request)
            due = self.planner.learn(request, rows, report, self.now)
            yield rows, request, report
            held += rows
            free -= len(rows)
            suspect_ok &= not any(row.crashes == 2 for row in rows)
            if free <= 0 or due > self.now:
                return
        raise AssertionError("the planner never comes to rest")


def claim_now(database, queue, kinds, free):
    """Enter as a worker that never reports back, and return the rows of each of its round trips."""
    me = workers.Identity(queue.name)
    with database.connect() as connection:
        epoch = workers.enter(connection, me, epoch=0, budget=free, routes={})
        return [rows for rows, _, _ in Claimer(queue, kinds).trips(connection, me.id, epoch, free)]


def claim_one(connection, me, epoch, kind):
    """Returns the claim's number."""
    *_, (rows, _, report) = Claimer(Queue(me.queue, 1), [kind]).trips(connection, me.id, epoch, 1)
    assert len(rows) == 1
    return report["claim"]


class HandGroup:
    """A group of the broker's app that claims and finishes jobs only when a test says so."""

    def __init__(self, broker, queue):
        self._database = broker.database
        self._me = workers.Identity(queue)
        self._claimer = Claimer(broker.registry.queues[queue], [])
        self._claimer.planner = Planner(broker.registry.queues[queue], broker.kinds)
        self._epoch = self._database.borrow(
            lambda connection: workers.enter(connection, self._me, epoch=0, budget=1, routes={})
        )
        self.held = {}  # Each row's claim.

    def claim(self, free=10):
        """Returns the rows that it got."""
        got = []
        with self._database.connect() as connection:
            trips = self._claimer.trips(connection, self._me.id, self._epoch, free, held=self.held)
            for rows, _, report in trips:
                self.held |= dict.fromkeys(rows, report["claim"])
                got += rows
        return got

    def finish(self, *rows):
        outcomes = [Outcome(row.id, self.held.pop(row), "done") for row in rows or list(self.held)]
        request = claims.Request(self._me.id, self._epoch, self._me.queue)
        self._database.borrow(lambda connection: claims.trip(connection, request, outcomes))
