"""A worker's group, with its real dispatcher, upkeep and executor, each of which moves only when told to."""

import threading
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from types import SimpleNamespace

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.worker.claiming import dispatcher as dispatching
from mainline_jobs.worker.services import Services
from tests.lifecycle.rules.records import require


class Line:
    """A connection as a group sees it. One thing happens at a time, so a real one serves all of them."""

    def __init__(self, world):
        self._world = world
        self.session = world.session
        self.opened_at = world.clock.elapsed
        self.patience = None
        self.reusable = True

    def query(self, sql, parameters=None, timeout=None):
        return self._world.query_as_worker(sql, parameters)

    def call(self, function, arguments, timeout=None):
        return self.query(
            f"SELECT * FROM dramatiq.{function}({','.join(['%s'] * len(arguments))})", arguments
        )

    def close(self):
        self.reusable = False


class Pool:
    """It notes when each task is due, and runs one only when told to."""

    error = connected = None
    losses = 0

    def __init__(self, line):
        self._line, self._due = line, {}
        self.open = self.close = self.sessions = list

    def schedule(self, task, at):
        self._due[task] = min(self._due.get(task, inf), at)

    def is_due(self, task, now):
        return self._due.get(task, inf) <= now

    def run(self, task):
        self._due.pop(task, None)
        self.schedule(task, task.run(lambda: self._line))


def retry_at_once(error):
    """In place of a dispatcher's pause after a failure. Any but an outage is the model's finding."""
    if not isinstance(error, DatabaseUnavailable):
        raise error
    return 0.0


class Run:
    """One run of a job, on a thread that goes on only while the caller of `advance` waits."""

    def __init__(self, group, claim):
        self.group, self.claim = group, claim
        self.finished = self.returned = False
        self.interrupt = self.connection = self.waited = None
        self._may_go, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.thread = threading.Thread(target=self._live, daemon=True)
        self.thread.start()

    def advance(self):
        self._may_go.release()
        require(self._has_stopped.acquire(timeout=60), self.claim, "hangs")

    def pause(self):
        self._has_stopped.release()
        self._may_go.acquire()
        interrupt, self.interrupt = self.interrupt, None
        if interrupt:
            self.claim.job.interrupt(interrupt)

    def _live(self):
        self._may_go.acquire()
        try:
            self.claim.settle(self.group.executor.run(self.claim))
        finally:
            self.finished = True
            self._has_stopped.release()


class Threads:
    def __init__(self, count):
        self._count = count

    def __len__(self):
        return self._count

    def resize(self, budget):
        self._count = budget

    def wake(self):
        pass


class Group:
    """Each is in a process of its own."""

    def __init__(self, world, queue, name):
        broker = world.broker
        self._world, self._name = world, name
        self.queue, self.executor = queue, broker.executor
        process = SimpleNamespace(
            registry=broker.registry,
            timings=broker.timings,
            kinds=broker.kinds,
            tick_job=broker.tick_job,
            database=None,
            shards=SimpleNamespace(close=lambda idle_for: None),
            declarations=broker.declarations,
            metrics_address=None,
        )
        self._ready, self._threads = SimpleQueue(), Threads(broker.registry.declared(queue).budget)
        self._line = Line(world)
        self._pool = Pool(self._line)
        self._services = services = Services(process, self._pool)
        services.listener.start = lambda: None
        del services._regular[services._depths.run]
        self.dispatcher = dispatching.Dispatcher(process, services, queue, self._ready, self._threads)
        self.dispatcher._outage.note = retry_at_once
        self.dispatcher.start()
        self.id = self.dispatcher.membership.id
        self._suspect = threading.Lock()
        self._up_since = world.clock.elapsed
        self.runs, self.ended_runs = [], {}
        self.down_since = self.epoch = None
        self.crashed = self.left = self.busy = self.said_stopping = self.looked_back = False

    @property
    def is_up(self):
        return self.down_since is None and not (self.left or self.busy)

    @property
    def is_working(self):
        return self.is_up and not self.dispatcher.stopping

    @property
    def age(self):
        return self._world.clock.elapsed - self._line.opened_at if self.is_up else 0.0

    @property
    def in_touch_for(self):
        return self._world.clock.elapsed - self._up_since if self.is_up else 0.0

    @property
    def has_free_thread(self):
        return self.is_working and len(self.dispatcher.owned) < self.dispatcher.budget

    @property
    def trip_is_due(self):
        return self.is_up and self._pool.is_due(self.dispatcher, self._world.clock.elapsed)

    def holds(self, id, number):
        return any((claim.row.id, claim.number) == (id, number) for claim in self.dispatcher.owned.values())

    def hear(self, channels):
        self._services.listener.hear(channels)

    def trip(self):
        dispatcher, others = self.dispatcher, dispatching._suspect
        dispatching._suspect, self.busy = self._suspect, True
        try:
            self._pool.run(dispatcher)
        finally:
            dispatching._suspect, self.busy = others, False
        self.said_stopping, self.left = dispatcher.stopping, dispatcher.finished.is_set()

    def keep(self):
        """Beat, and do the duties that are due. Returns whether there was anything to do."""
        if not self.is_up:
            return False
        services, now = self._services, self._world.clock.elapsed
        acted = services.listener.beat_if_due(self._line)
        for runner in (services._repairing, services._ticking, services._housekeeping, services._polling):
            for _ in [at for at in runner._due.values() if at <= now]:
                self._pool.run(runner)
                acted = True
        return acted

    def thaw(self):
        self.down_since, self._up_since = None, self._world.clock.elapsed
        self._services.listener._beat_at = 0.0

    def take_claim(self):
        """The run of the next claim, if there is one and a thread for it."""
        if len(self.runs) < len(self._threads):
            with suppress(Empty):
                self.runs.append(Run(self, self._ready.get_nowait()))
                return self.runs[-1]
        return None

    def note_end(self, run):
        self.runs.remove(run)
        self.ended_runs[run.claim.row.id, run.claim.number] = run

    def __str__(self):
        return self._name
