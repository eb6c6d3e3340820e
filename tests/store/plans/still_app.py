"""An app, and a worker for it that has no threads, so that every run makes the same statements."""

import time
from collections import Counter
from contextlib import ExitStack, suppress
from contextvars import Context
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import dramatiq
import psycopg2

from mainline_jobs import Broker, Registry, Snooze, actor, current_job, step
from mainline_jobs.control import Control
from mainline_jobs.execution.claim import Claim
from mainline_jobs.steps import step_writer
from mainline_jobs.store import Database, claims, ticks, workers
from mainline_jobs.store.claims import Request
from mainline_jobs.worker.claiming.planner import Planner
from mainline_jobs.worker.upkeep.duties import Reconciler

HOUR = timedelta(hours=1)
QUEUES = {
    "work": {},
    "deep": {},
    "limited": {"fleet_limit": 1000, "tenant_limit": 1000},
    "in_order": {"fair": False},
    "ticking": {},
}


class StillApp:
    """Its sessions, and so their plans, last as long as it does."""

    def __init__(self, url):
        self.broker = broker = Broker(url, registry=Registry())
        self._patches = ExitStack()
        for owner, name, value in (
            (dramatiq.broker, "global_broker", broker),  # Pipelines and groups go there.
            (step_writer, "_IDLE", 3600),
            (ticks, "BATCH", 3),  # As many as the scenario makes due.
        ):
            self._patches.enter_context(patch.object(owner, name, value))
        self._sessions = {}
        self._url = url
        self.connection = broker.database.connect()
        self.own = psycopg2.connect(url)  # The app's own connection.
        for queue, settings in QUEUES.items():
            broker.registry.add_queue(queue, budget=50, **settings)
        self._declare_actors()
        broker.publish(self.connection, booting=True)
        self.groups = {queue: self.enter(queue) for queue in QUEUES}
        Reconciler().run(self.connection)
        self._planners = {
            name: Planner(queue, broker.kinds) for name, queue in broker.registry.queues.items()
        }
        self._clock = 0.0

    def _declare_actors(self):
        def declare(queue="work", **options):
            def declared(fn):
                self.broker.registry.add_kind(fn.__name__, queue=queue)
                setattr(self, fn.__name__, actor(fn, broker=self.broker, **options))

            return declared

        @declare()
        def plain(*given): ...

        @declare(batch=(3, timedelta(0)))
        def batched(items): ...

        @declare(store_results=True)
        def answers(*given):
            return 42

        @declare(max_retries=1, min_backoff=1, max_backoff=1)
        def fails():
            raise ValueError

        @declare()
        def snoozes():
            raise Snooze(HOUR)

        @declare("limited", rate_limit=(100_000, timedelta(seconds=1)), tenant_rate_limit=(100_000, HOUR))
        def rated(): ...

        self.broker.registry.add_limit("shared", rate=(10**9, HOUR), concurrency=1000)
        self.broker.registry.add_limit("narrow", rate=(10**9, HOUR), concurrency=1)

        @declare(limit="shared")
        def shares(): ...

        @declare(limit="narrow")
        def takes_turns(): ...

        @declare("ticking", every=HOUR)
        def hourly(): ...

        @declare("ticking")
        def ticked(): ...

        @declare()
        def runs_steps():
            step.run("alone", int)
            with self.own, self.broker.using(self.own):
                step.run("in a transaction", int)
            current_job().progress(1, 2)

        @declare()
        def waits():
            step.run("first", int)
            step.wait_for("approval", timeout=HOUR)

        @declare()
        def waits_for_event(name):
            step.wait_for_event(name)

        @declare(max_retries=0)
        def recovers():
            with suppress(ValueError):
                step.run("fails", int, "no number")
            with suppress(ValueError), self.own, self.broker.using(self.own):
                step.run("rolled back", int)
                raise ValueError
            step.run("last", int, "no number")

        @declare(max_retries=0)
        def calls(*kinds):
            step.call("children", [self.broker.actors[kind].message() for kind in kinds])

    def alone(self, purpose):
        """A pool for one purpose. Routines share statements, and the first to run one makes its plan."""
        return self._sessions.setdefault(purpose, Database(self._url))

    def call(self, function, *arguments, **keywords):
        return self.alone(function).borrow(lambda connection: function(connection, *arguments, **keywords))

    def operate(self, action, *arguments, **keywords):
        return getattr(Control(self.alone(action)), action)(*arguments, **keywords)

    def take_on_ballast(self):
        self.broker.schedules.set("a", self.ticked.message(), every=HOUR)
        self.broker.schedules.set("b", self.plain.message_with_options(queue="ticking"), every=HOUR)
        self.connection.query(Path(__file__).with_name("ballast.sql").read_text(), timeout=None)

    def bloat(self):
        self.connection.query(Path(__file__).with_name("bloat.sql").read_text(), timeout=None)

    def enter(self, queue):
        me, declaration = workers.Identity(queue), self.broker.declarations.current()
        routes = dict.fromkeys(declaration.kinds_by_queue.get(queue, ()), queue)
        return me, self.call(
            workers.enter, me, epoch=0, budget=50, routes=routes, declaration=declaration.digest
        )

    def leave(self, me):
        self.alone(workers.leave).query("DISCARD PLANS")  # A session does this once, so it has none for it.
        self.call(workers.leave, me)

    def beat(self, queue):
        me, epoch = self.groups[queue]
        return self.call(
            workers.beat, [workers.GroupHeartbeat(me.id, queue, epoch, budget=50)], horizon=2 * HOUR
        )

    def claim(self, queue="work", free=10, *, look_back=True, group=None, wait=True):
        """Up to `free` claims. If there are none, nothing is about to be released either."""
        (me, epoch), planner = group or self.groups[queue], self._planners[queue]
        if look_back:
            self._clock += 1000  # Every look is due. While the clock stands still, none is.
            planner.start_over()
        while True:
            request = planner.request(Request(me.id, epoch, queue, free), (), 50, self._clock)
            rows, report = claims.trip(self.connection, request)
            due = planner.learn(request, rows, report, self._clock)
            if rows:
                offset = time.perf_counter() - report["now"]
                return [Claim(row, queue, report["claim"], offset, lambda *settled: None) for row in rows]
            if due > self._clock:
                if not wait or report["again"] is None or report["again"] > 0.3:
                    return []
                time.sleep(max(report["again"], 0))

    def run(self, claimed):
        return [Context().run(self.broker.executor.run, claim) for claim in claimed]

    def store(self, outcomes, queue="work"):
        me, epoch = self.groups[queue]
        _, report = claims.trip(
            self.connection, Request(me.id, epoch, queue, held_since=time.time() + 1000), outcomes
        )
        assert not report["dropped"]
        return Counter(outcome.ending for outcome in outcomes)

    def drain(self, queue="work", free=10, *, look_back=True):
        """Run jobs until none is ready, and count their endings."""
        endings = Counter()
        while claimed := self.claim(queue, free, look_back=look_back):
            endings += self.store(self.run(claimed), queue)
        return endings

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._patches.close()
        for me, _ in self.groups.values():
            workers.leave(self.connection, me)
        for database in self._sessions.values():
            database.close()
        self.own.close()
        self.connection.close()
        self.broker.close()
