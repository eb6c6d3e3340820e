"""The operator's commands and pages on a million jobs that have not been vacuumed."""

import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from benchmarks.compare import Figures
from benchmarks.harness import Servers
from mainline_jobs.store import Database, migrate

# Where the done, ready and dead jobs end in each hundred. The rest are scheduled or retrying.
SHAPES = {"done": (97, 98, 99), "ready": (2, 98, 99), "dead": (5, 9, 99), "scheduled": (2, 3, 4)}
COMMANDS = (
    *("status", "why q0", "why JOB", "show JOB", "doctor", "list", "list --kind kind_3"),
    *("list --state dead", "list --state ready --queue q0", "list --error Error1"),
    # These match nothing, so no LIMIT ends them early.
    *("list --error Error9", "list --error Error1 --kind kind_3 --queue q8", "list --kind kind_3 --queue q8"),
    *("list --search nowhere", "list --search text", "list --search wrong --state dead"),
    *("list --tenant t7", "list --tenant nobody", "pause --tenant nobody"),
)
PAGES = (
    *("/", "/timeline", "/timeline?span=604800", "/jobs", "/jobs?state=dead&kind=kind_3&error=Error1"),
    *("/jobs/JOB", "/failures", "/workers", "/schedules", "/metrics", "/discovery"),
    "/jobs?queue=q8&kind=kind_3&error=Error1",
    *("/jobs?search=nowhere", "/jobs?search=actor_name", "/jobs?tenant=nobody", "/jobs?before=MIDDLE&id=JOB"),
    *("/jobs?tenant=t7", "/jobs?state=ready", "/jobs?after=MIDDLE&id=JOB"),
)
COMMAND = [sys.executable, "-m", "mainline_jobs"]


def seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(3))


def run_command(env: dict[str, str], line: str) -> None:
    done = subprocess.run([*COMMAND, *line.split()], env=env, capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr  # 3 is a finding.


def time_pages(env: dict[str, str], job: str) -> Figures:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [*COMMAND, "web", "--port", "0"], env=env, stdout=subprocess.PIPE, text=True
    ) as web:
        try:
            base = web.stdout.readline().split()[-1]
            middle = f"{datetime.now(UTC) - timedelta(minutes=25):%Y-%m-%dT%H:%M:%SZ}"
            addresses = {page: base + page.replace("JOB", job).replace("MIDDLE", middle) for page in PAGES}
            return {page: seconds(lambda url=url: opener.open(url).read()) for page, url in addresses.items()}
        finally:
            web.terminate()


def reading(servers: Servers) -> Figures:
    figures = {}
    for shape, ends in SHAPES.items():
        with servers.scratch() as target, Database(target.dsn) as database:
            migrate(database)
            fill = Path(__file__).with_suffix(".sql").read_text()
            database.query(fill, dict(zip(("done", "ready", "dead"), ends, strict=True)), timeout=None)
            database.query("CHECKPOINT", timeout=None)
            [(job,)] = database.query(
                "SELECT id::text FROM dramatiq.job WHERE state = 'ready' AND queue = 'q0' "
                "ORDER BY run_at DESC LIMIT 1"
            )
            env = os.environ | {"DATABASE_URL": target.dsn}
            commands = {
                line: seconds(partial(run_command, env, line.replace("JOB", job))) for line in COMMANDS
            }
            for what, times in (("command", commands), ("page", time_pages(env, job))):
                print({name: round(took, 2) for name, took in times.items()}, file=sys.stderr)
                figures[f"mostly {shape}: slowest {what}, s"] = max(times.values())
            if shape == "done":
                figures["mostly done: plan, s"] = seconds(partial(run_command, env, "plan"))
    return figures
