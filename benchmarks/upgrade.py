"""Upgrading a million stored jobs from the last release, under its own senders and worker."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.compare import Figures
from benchmarks.harness import Servers, percentile
from mainline_jobs.store import Database, migrate
from tests import released

COMMAND = ["-m", "mainline_jobs"]
OPEN_FOR = 5  # Seconds for which a transaction holds a sender's lock in the upgrade's way.

APP = """
import os, time, dramatiq
from mainline_jobs import Broker, actor, registry

dramatiq.set_broker(Broker())
registry.add_queue("live", budget=10)
registry.add_kind("noop", queue="live")
noop = actor(lambda: None, actor_name="noop")

def keep_sending():
    waits = []
    while not os.path.exists("stop"):
        began = time.perf_counter()
        noop.send()
        waits.append(time.perf_counter() - began)
        time.sleep(0.004)
    print(*waits)
"""

# Of each hundred, 80 are done, 10 ready in a queue that has no worker, 5 scheduled and 5 dead.
FILL = """
    INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, hold, run_at, message)
    SELECT gen_random_uuid(), 'stored', 'kind_' || n % 20,
        CASE WHEN n % 100 < 80 THEN 'done' WHEN n % 100 < 95 THEN 'queued' ELSE 'rejected'
        END::dramatiq.state,
        CASE WHEN n % 100 BETWEEN 90 AND 94 THEN 'time' END::dramatiq.hold,
        now() + CASE WHEN n % 100 BETWEEN 90 AND 94 THEN interval '1 day' ELSE '0' END,
        json_build_object('actor_name', 'kind_' || n % 20, 'args', json_build_array(n, repeat('text', 40)))
    FROM generate_series(1, 1000000) AS n
"""
LIVE = """
    SELECT count(*) FILTER (WHERE state = 'done'), max(date_part('epoch', started_at - sent_at))
    FROM dramatiq.queue WHERE queue_name = 'live'
"""


def upgrade(servers: Servers) -> Figures:
    with ExitStack() as stack:
        url = stack.enter_context(servers.scratch()).dsn
        database = stack.enter_context(Database(url))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "app.py").write_text(APP)
        env = os.environ | released.unpack(folder) | {"DATABASE_URL": url, "MAINLINE_APP": "app"}

        def start_old(*arguments: str) -> subprocess.Popen[bytes]:
            child = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        assert start_old(*COMMAND, "migrate").wait() == 0
        database.query(f"{FILL}; ANALYZE", timeout=None)
        database.query("CHECKPOINT", timeout=None)
        start_old(*COMMAND, "worker")
        while not database.query("SELECT 1 FROM dramatiq.worker"):
            time.sleep(0.1)
        senders = [start_old("-c", "import app; app.keep_sending()") for _ in range(2)]
        time.sleep(2)

        blocker = stack.enter_context(database.connect())
        blocker.begin_query(f"LOCK dramatiq.queue IN ROW EXCLUSIVE MODE; SELECT pg_sleep({OPEN_FOR})")
        began = time.perf_counter()
        migrate(database, lambda line: print(line, file=sys.stderr))
        took = time.perf_counter() - began
        blocker.end_query()

        time.sleep(2)
        (folder / "stop").touch()
        waits = [float(wait) for sender in senders for wait in sender.communicate()[0].split()]
        assert not any(sender.returncode for sender in senders), "a send failed"
        time.sleep(2)
        [(done, longest_start)] = database.query(LIVE)
        assert done == len(waits)
    return {
        "upgrade: s": took,
        "upgrade: sends": len(waits),
        "upgrade: send p99 ms": percentile(waits, 0.99) * 1000,
        "upgrade: longest send ms": max(waits) * 1000,
        "upgrade: longest from send to start ms": longest_start * 1000,
    }
