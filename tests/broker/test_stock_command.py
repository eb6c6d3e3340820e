"""Dramatiq's own `dramatiq` and `dramatiq-gevent` commands."""

import signal
import sysconfig
from pathlib import Path

import pytest

from tests.support import count_states, wait_for_state, wait_until

pytestmark = pytest.mark.dramatiq

APP = """
for name, budget in ("scan", 3), ("cron", 1):
    registry.add_queue(name, budget=budget)
    registry.add_kind(name, queue=name)

@dramatiq.actor(queue_name="scan")
def scan():
    note("scanning")
    while not os.path.exists("finish"):
        time.sleep(0.01)

@dramatiq.actor(queue_name="cron", min_backoff=1)
async def cron():
    if current_job().attempt == 1:
        sys.exit(1)
"""


def start(app, program, threads):
    path = Path(sysconfig.get_path("scripts"), program)
    return app.write(APP).start([path, "app", "--processes", "1", "--threads", str(threads)])


@pytest.mark.parametrize("program", ["dramatiq", "dramatiq-gevent"])
def test_it_keeps_to_the_budgets_and_drains_on_sigterm(app, routed, program):
    scan, cron = (routed(name, actor_name=name)(lambda: None) for name in ("scan", "cron"))
    for _ in range(10):
        scan.send()
    worker = start(app, program, threads=8)
    wait_until(lambda: len(app.notes) >= 3)
    wait_for_state(app.database, cron.send(), "done")
    assert count_states(app.database) == {"running": 3, "ready": 7, "done": 1}

    worker.signal(signal.SIGTERM)
    wait_until(
        lambda: app.database.query("SELECT 1 FROM dramatiq.worker WHERE queue_name = 'scan' AND stopping")
    )
    (app.folder / "finish").touch()
    assert worker.wait() == 0
    assert count_states(app.database) == {"ready": 7, "done": 4}
    assert app.database.query("SELECT id FROM dramatiq.worker") == []


def test_it_refuses_fewer_threads_than_the_budgets(app):
    worker = start(app, "dramatiq", threads=3)
    assert worker.wait() != 0
    assert "Pass --threads 4" in worker.log
