"""A worker's group, with its real dispatcher, keeper and executor, each of which moves only when told to."""

import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import SimpleNamespace

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.worker.claiming import dispatcher as dispatching
from mainline_jobs.worker.peers import Peers
from mainline_jobs.worker.upkeep.maintenance import CONTROL, Keeper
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

    def close(self):
        self.reusable = False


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
            database=SimpleNamespace(connect=lambda: Line(world), close=lambda idle_for: None),
            peers=Peers(broker.registry, broker.kinds),
            metrics_address=None,
        )
        self._ready, self._threads = SimpleQueue(), Threads(broker.registry.declared(queue).budget)
        self.dispatcher = dispatching.Dispatcher(process, queue, self._ready, self._threads)
        self.id = self.dispatcher.membership.id
        self._keeper, self._keepers_line = Keeper(process, self.dispatcher), Line(world)
        del self._keeper._due[self._keeper.depth.run]
        self._suspect = threading.Lock()
        self._next_trip, self._up_since = 0.0, world.clock.elapsed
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
        return self._world.clock.elapsed - self._keepers_line.opened_at if self.is_up else 0.0

    @property
    def in_touch_for(self):
        return self._world.clock.elapsed - self._up_since if self.is_up else 0.0

    @property
    def has_free_thread(self):
        return self.is_working and len(self.dispatcher.held) < self.dispatcher.budget

    @property
    def trip_is_due(self):
        return self.is_up and (self.dispatcher._rung or self._next_trip <= self._world.clock.elapsed)

    def holds(self, id, number):
        return any((claim.row.id, claim.number) == (id, number) for claim in self.dispatcher.held.values())

    def hear(self, channels):
        if channels & {CONTROL, f"dramatiq.{self.queue}.enqueue"}:
            self.dispatcher.wake(look_back=CONTROL in channels)
        if CONTROL in channels:
            self._keeper._due[self._keeper._beat] = 0.0

    def trip(self):
        dispatcher, others = self.dispatcher, dispatching._suspect
        dispatching._suspect, self.busy = self._suspect, True
        try:
            self._next_trip = dispatcher._trip()
        except DatabaseUnavailable:
            dispatcher.membership.disconnect()
            dispatcher._resending, self._next_trip = True, 0.0
        finally:
            dispatching._suspect, self.busy = others, False
        self.said_stopping = dispatcher.stopping
        if dispatcher.stopping and not dispatcher.held:
            dispatcher._leave()
            self.left = True

    def keep(self):
        """Do the duties that are due. Returns whether there were any."""
        due, now = self._keeper._due, self._world.clock.elapsed
        duties = [duty for duty in due if due[duty] <= now] if self.is_up else []
        for duty in duties:
            with suppress(DatabaseUnavailable):
                self._keeper._run_duty(duty, self._keepers_line)
        return bool(duties)

    def thaw(self):
        self.down_since, self._up_since = None, self._world.clock.elapsed
        self._keeper._due[self._keeper._beat] = 0.0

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
