"""One seed from start to finish, which leaves its ledger in a folder."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database, migrate
from tests.chaos import settings, storm
from tests.chaos.fleet import SLOTS, Fleet
from tests.chaos.jobs import make_broker
from tests.chaos.ledger import Ledger
from tests.chaos.load import MARKERS, Load

# With no job finishing for this many seconds after the storm, the rest are stuck.
PATIENCE = 45
# The schedules go on for ever, so their ticks count only up to the given time.
AUDITED = "(queue <> 'clock' OR scheduled_at < to_timestamp(%s))"


def run(seed, jobs, faults, folder):
    with (
        closing(Ledger(folder, "harness")) as ledger,
        temporary_postgres() as server,
        Database(server.url) as database,
        closing(make_broker(server.url, ledger)) as broker,
    ):
        migrate(database)
        database.query(MARKERS)
        load = Load(broker, server.url, ledger)
        errands = load.plan(Random(f"load {seed}"), jobs)
        with Fleet(server.url, folder, ledger) as fleet, ThreadPoolExecutor(1) as background:
            weather = storm.Storm(
                storm.plan(Random(f"storm {seed}"), faults), server, database, fleet, ledger
            )
            for slot in SLOTS:
                fleet.working(slot)
            stopped = threading.Event()
            sending = background.submit(load.send, errands, weather.progress, stopped)
            try:
                weather.blow()
                until = time.time() + settings.TICK
                sending.result()
            finally:
                stopped.set()
            drain(broker, fleet, ledger, until)
            read_gauges(broker, fleet, ledger)
            states = database.query(f"SELECT id::text, state FROM dramatiq.job WHERE {AUDITED}", [until])
            ledger.write("states", states=dict(states))
            save_unfinished(database, folder)
        (folder / "postgres.log").write_bytes(server.log.read_bytes())


def drain(broker, fleet, ledger, until):
    least, deadline = float("inf"), 0.0
    while least and (time.monotonic() < deadline or not deadline):
        time.sleep(1)
        revive(broker, fleet, ledger)
        [(left,)] = broker.database.query(
            f"""
            SELECT count(*) + (SELECT count(*) FROM dramatiq.schedule WHERE next_tick < to_timestamp(%s))
            FROM dramatiq.job
            WHERE {AUDITED} AND (stored_state IN ('queued', 'consumed') OR state = 'dead' AND crashes >= 3)
            """,
            [until, until],
        )
        if left < least:
            least, deadline = left, time.monotonic() + PATIENCE


def revive(broker, fleet, ledger):
    """Retry the jobs that three crashes caught, as an operator would, so that what follows them runs."""
    for id, workers in broker.database.query(
        """
        SELECT id::text, ARRAY(
            SELECT worker FROM dramatiq.history WHERE id = job.id AND error_type = 'WorkerCrashed'
        )
        FROM dramatiq.job WHERE stored_state = 'rejected' AND state = 'dead' AND crashes >= 3
        """
    ):
        ledger.write("crashed_out", id=id, workers=[fleet.names[int(w.split(":")[-2])] for w in workers])
        broker.control.retry(id)


def read_gauges(broker, fleet, ledger):
    broker.control.pause("clock")
    deadline = time.monotonic() + 10
    for worker in map(fleet.working, SLOTS):
        while True:
            active = {queue: worker.metric("river_job_active", queue=queue) for queue in settings.KINDS}
            if not any(active.values()) or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        ledger.write("gauges", worker=worker.name, active=active)


def save_unfinished(database, folder):
    """The database goes with the run, so keep what it knew about any job that is stuck."""
    rows = database.query(
        "SELECT job::text FROM dramatiq.job WHERE stored_state IN ('queued', 'consumed') "
        "UNION ALL SELECT edge::text FROM dramatiq.dependency AS edge WHERE status <> 'met'"
    )
    (folder / "unfinished.txt").write_text("".join(f"{row}\n" for (row,) in rows))
