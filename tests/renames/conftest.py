import pytest

from mainline_jobs import Broker, Registry, actor
from mainline_jobs.store import catalog
from mainline_jobs.worker import Worker
from tests.deploys import StillGroup
from tests.support import QUICK


class Release:
    """One version of an app, with one queue."""

    def __init__(self, url):
        self.broker = Broker(url, registry=Registry(), timings=QUICK)
        self.broker.registry.add_queue("work", budget=4)
        self.workers = []

    def add(self, name, fn=lambda *args: None, formerly=(), **options):
        self.broker.registry.add_kind(name, queue="work", formerly=formerly)
        return actor(fn, actor_name=name, broker=self.broker, **options)

    def enter(self):
        """A worker that is live, and claims nothing."""
        with self.broker.database.connect() as connection:
            self.broker.publish(connection, booting=True)
        self.group = StillGroup(self.broker, "work").enter()
        self.broker.database.query(  # It has no connection, and does not beat.
            "UPDATE dramatiq.worker SET sessions = NULL, stale_after = '1 hour' WHERE id = %s",
            [self.group.id],
        )
        return self

    def leave(self):
        self.group.leave()
        with self.broker.database.connect() as connection:
            catalog.reconcile(connection)

    def work(self):
        with self.broker.database.connect() as connection:
            self.broker.publish(connection, booting=True)
        self.workers.append(Worker(self.broker, ()))
        self.workers[-1].start()

    def stop(self):
        while self.workers:
            self.workers.pop().stop(grace=0)


@pytest.fixture
def release(url):
    made = []

    def release():
        made.append(Release(url))
        return made[-1]

    yield release
    for one in made:
        one.stop()
        one.broker.close()


@pytest.fixture
def rename(database):
    """Do what workers do after the stored name has changed."""

    def rename(batch=2):
        for _ in range(100):
            if not database.query("SELECT dramatiq.rename_some(%s)", [batch])[0][0]:
                return
        raise AssertionError("the rename does not end")

    return rename
