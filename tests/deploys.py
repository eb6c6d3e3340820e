"""Deploys whose workers have no threads, so that a test decides the order of everything."""

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.store import workers
from mainline_jobs.worker.membership import Membership
from mainline_jobs.worker.upkeep.duties import Reconciler
from mainline_jobs.worker.upkeep.heartbeat import Heartbeat
from mainline_jobs.worker.upkeep.scheduler import Scheduler


class Deploy:
    """`kinds` gives each kind its queue and its actor's options. Every queue gets `settings`."""

    def __init__(self, url, kinds, budget=1, **settings):
        self.broker = broker = Broker(url, registry=Registry())
        for kind, (queue, options) in kinds.items():
            if queue not in broker.registry.queues:
                broker.registry.add_queue(queue, budget=budget, **settings)
            broker.registry.add_kind(kind, queue=queue)
            actor(lambda: None, actor_name=kind, broker=broker, **options)

    def announce(self, booting=False):
        """As `migrate --app` does."""
        with self.broker.database.connect() as connection:
            self.broker.publish(connection, booting=booting)

    def start(self, queue):
        self.announce(booting=True)
        return StillGroup(self.broker, queue).enter()


class StillGroup:
    budget, stopping = 1, False

    def __init__(self, broker, queue):
        self.broker, self.queue, self.owned = broker, queue, {}
        self.membership = Membership(broker, queue)
        self.id = self.membership.id

    def obey(self, budget, cancelled): ...

    def request_trip(self): ...

    def enter(self):
        with self.broker.database.connect() as connection:
            self.membership.enter(connection, self.budget, [])
        self.beat()
        return self

    def beat(self):
        """A heartbeat, and the repair that it calls for. Returns whether it called for one."""
        heartbeat = Heartbeat(self.broker.timings, list, sessions=list, troubles=list, on_reply=id)
        with self.broker.database.connect() as connection:
            orders = heartbeat.send(connection, [self])
            if changed := orders["catalog_changed"] or bool(orders["undeclared"]):
                Reconciler().run(connection)
        return changed

    def tick(self):
        with self.broker.database.connect() as connection:
            while Scheduler(self.id, self.broker.tick_job).run(connection) == 0:
                pass

    def leave(self):
        with self.broker.database.connect() as connection:
            workers.leave(connection, self.membership.identity)
