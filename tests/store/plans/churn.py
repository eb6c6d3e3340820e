"""Loads that go on beside an idle open transaction, which keeps every dead row and index entry in place.

A scan that starts from the beginning then steps over more with every job. A worker still looks back now and
then, within a share of its time, so those looks are left out.
"""

import time
import uuid

from mainline_jobs.store import Database
from tests.store.plans.meter import lasting
from tests.store.plans.still_app import StillApp

LOADS = {}
FEW, MANY = 5, 150
FACTOR, MARGIN = 1.5, 15  # An index may have grown a level deeper.
# So many that it shows even if a scan steps over them in the index alone.
MORE_BLOAT = """
    INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, claim, mtime, message)
    SELECT gen_random_uuid(), 'limited', 'gone', 'consumed', n, now() - interval '1 day', '{}'
    FROM generate_series(1, 10000) AS n;
    DELETE FROM dramatiq.queue WHERE kind = 'gone';
    INSERT INTO dramatiq.dependency (child, parent, queue_name, noted_at)
    SELECT gen_random_uuid(), gen_random_uuid(), 'work', now() - interval '1 day'
    FROM generate_series(1, 10000);
    DELETE FROM dramatiq.dependency WHERE status = 'check' AND queue_name = 'work'
"""


def load(send):
    """It sends so many jobs, and returns their queue and how many will be done."""
    LOADS[send.__name__] = send
    return send


@load
def plain_jobs(app, count):
    app.broker.enqueue_many(app.plain.message() for _ in range(count))
    return "work", count


@load
def delayed_jobs(app, count):
    app.broker.enqueue_many(app.plain.message_with_options(delay=5) for _ in range(count))
    return "work", count


@load
def limited_jobs(app, count):
    app.broker.enqueue_many(app.rated.message_with_options(tenant="one") for _ in range(count))
    return "limited", count


@load
def jobs_under_a_named_limit(app, count):
    app.broker.enqueue_many(app.shares.message_with_options(cost=3) for _ in range(count))
    return "work", count


@load
def keyed_jobs(app, count):
    keys = [uuid.uuid4() for _ in range(count)]
    app.broker.enqueue_many(
        app.plain.message_with_options(concurrency_key=key, priority=priority)
        for key in keys
        for priority in (0, 1)
    )
    return "work", 2 * count


@load
def unique_jobs(app, count):
    keys = [uuid.uuid4() for _ in range(count)]
    with app.own, app.broker.using(app.own):
        app.broker.enqueue_many(app.plain.message_with_options(unique_key=key) for key in keys * 2)
    return "work", count


@load
def children(app, count):
    parents = [app.plain.message() for _ in range(count)]
    app.broker.enqueue_many(parents)
    app.broker.enqueue_many(app.plain.message_with_options(after=[parent]) for parent in parents)
    return "work", 2 * count


@load
def calls(app, count):
    app.broker.enqueue_many(app.calls.message("plain") for _ in range(count))
    return "work", 2 * count


@load
def signals(app, count):
    waiting = [app.waits.message() for _ in range(count)]
    app.broker.enqueue_many(waiting)
    app.drain(free=50, look_back=count > FEW)
    for job in waiting:
        app.broker.signal(job, "approval")
    return "work", count


@load
def bursts(app, count):
    """A full batch of notes and of edges, which are then taken by priority. Nothing waits for any of them."""
    app.connection.query("""
        INSERT INTO dramatiq.changed_parent SELECT 'work', 0, 'done', '{}' FROM generate_series(1, 250);
        INSERT INTO dramatiq.changed_key VALUES ('work', 'plain', 'free');
        INSERT INTO dramatiq.dependency (child, parent, queue_name) /* not measured */
        SELECT gen_random_uuid(), gen_random_uuid(), 'work' FROM generate_series(1, 500)
    """)
    return "work", 0


def churn(meter, url):
    """A line for each statement that costs more for a few jobs after many others than it did before them."""

    def cost_of_a_few(send):
        found_all = []

        def work():
            queue, jobs = send(app, FEW)
            found_all.append(app.drain(queue, look_back=False)["done"] == jobs)

        # On a busy machine, a job may commit so late that only looking back finds it.
        while len(found_all) < 20:
            queue, _ = send(app, FEW)
            app.drain(queue)
            app.drain(send(app, FEW)[0], look_back=False)
            time.sleep(0.025)  # Every scan covers the last 20 ms again.
            app.drain(queue, look_back=False)
            costs = meter.measure(work)
            if found_all[-1]:
                return costs
        raise AssertionError(f"{send.__name__} are found only by looking back")

    def grown(name):
        return {
            id: f"{name}: {earlier.each:.0f} buffers grew to {cost.each:.0f}: {cost}"
            for id, cost in cost_of_a_few(LOADS[name]).items()
            if (earlier := before[name].get(id)) and cost.each > FACTOR * earlier.each + MARGIN
        }

    meter.set_for_every_session("plan_cache_mode", "force_generic_plan")
    with Database(url) as database, StillApp(url) as app, database.connect() as idle:
        # The plans are made while the tables hold a few finished jobs, as on a new database.
        for _ in range(2):
            database.query("ANALYZE")
            for send in LOADS.values():
                app.drain(send(app, FEW)[0])
        app.take_on_ballast()
        # A job that runs throughout, and so from before every later count of running jobs.
        app.rated.send_with_options(tenant="one")
        assert app.claim("limited")
        idle.query("BEGIN; SELECT pg_current_xact_id()")
        before = {name: cost_of_a_few(send) for name, send in LOADS.items()}
        app.bloat()
        database.query(MORE_BLOAT)
        for name, send in LOADS.items():
            queue, jobs = send(app, MANY)
            assert app.drain(queue, free=50)["done"] == jobs
            yield from lasting(grown, name)
