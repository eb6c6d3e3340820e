"""One seed from start to finish, which leaves its ledger in a folder."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random

from mainline_jobs.local import temporary_postgres
from mainline_jobs.store import Database, migrate
from tests.chaos import durable, evidence, hostile, sagas, settings, storm
from tests.chaos.client import CRASHED_OUT, MARKERS, Client
from tests.chaos.evidence import AUDITED
from tests.chaos.fleet import SLOTS, Fleet
from tests.chaos.jobs import make_broker
from tests.chaos.ledger import Ledger
from tests.chaos.load import Load

# With no job finishing for this many seconds after the storm, the rest are stuck.
PATIENCE = 45


def set_up(stack, folder):
    """A storm's ledger, server and database, which last as long as `stack`."""
    ledger = stack.enter_context(closing(Ledger(folder, "harness")))
    server = stack.enter_context(temporary_postgres())
    stack.callback(lambda: (folder / "postgres.log").write_bytes(server.log.read_bytes()))
    migrate(database := stack.enter_context(Database(server.url)))
    return ledger, server, database


def run(seed, jobs, faults, folder):
    with ExitStack() as stack:
        enter = stack.enter_context
        ledger, server, database = set_up(stack, folder)
        for sql in (MARKERS, durable.TABLE, sagas.TABLE, hostile.REFUSALS, evidence.CLAIMS):
            database.query(sql)
        clients = {
            deploy: Client(enter(closing(make_broker(server.url, ledger, deploy))), server.url, ledger)
            for deploy in settings.DEPLOYS
        }
        client, load = clients[settings.LAST_DEPLOY], Load(clients)
        errands = load.plan(Random(f"load {seed}"), jobs)
        load.store_schedules()

        fleet = enter(Fleet(server.url, folder, ledger, Random(f"fleet {seed}")))
        weather = storm.Storm(storm.plan(Random(f"storm {seed}"), faults), server, database, fleet, ledger)
        for slot in SLOTS:
            fleet.working(slot)
        stopped = threading.Event()
        sending = enter(ThreadPoolExecutor(1)).submit(load.send, errands, weather.progress, stopped)
        stack.callback(stopped.set)
        weather.blow()
        until = time.time() + settings.TICK
        weather.finish_deploy()
        sending.result()
        drain(client, until)
        evidence.collect(client, fleet, until)


def drain(client, until):
    least, deadline = float("inf"), 0.0
    while least and (time.monotonic() < deadline or not deadline):
        time.sleep(1)
        client.revive()
        [(left,)] = client.broker.database.query(
            f"""
            SELECT count(*) + (SELECT count(*) FROM dramatiq.timetable WHERE next_tick < to_timestamp(%s))
            FROM dramatiq.job
            WHERE {AUDITED} AND (stored_state IN ('queued', 'consumed') OR {CRASHED_OUT} AND kind <> 'poison')
            """,
            [until, until],
        )
        if left < least:
            least, deadline = left, time.monotonic() + PATIENCE
