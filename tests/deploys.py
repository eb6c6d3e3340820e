"""Deploys whose workers have no threads, so that a test decides the order of everything."""

from dataclasses import dataclass, field

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.store import workers
from mainline_jobs.worker.membership import Membership
from mainline_jobs.worker.peers import Peers
from mainline_jobs.worker.upkeep.duties import Reconciler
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


@dataclass
class _Idle:
    queue: str
    budget: int = 1
    stopping: bool = False
    error: str | None = None
    due: float = 0.0
    held: dict = field(default_factory=dict)

    def stuck(self):
        return []

    def obey(self, budget, cancelled): ...


class StillGroup:
    def __init__(self, broker, queue):
        self.broker = broker
        self.queue = queue
        self._membership = Membership(broker, _Idle(queue))
        self.id = self._membership.id

    def enter(self):
        self._membership.connect(1, [])
        self._membership.disconnect()
        self.beat()
        return self

    def beat(self):
        """A heartbeat, and the repair that it calls for. Returns whether it called for one."""
        with self.broker.database.connect() as connection:
            orders = self._membership.beat(connection)
            if changed := orders["catalog_changed"] or orders["undeclared"]:
                Reconciler(Peers(self.broker.registry, self.broker.kinds)).run(connection)
        return changed

    def tick(self):
        with self.broker.database.connect() as connection:
            while Scheduler(self.id, self.broker.tick_job).run(connection) == 0:
                pass

    def leave(self):
        with self.broker.database.connect() as connection:
            workers.leave(connection, self._membership.identity)
