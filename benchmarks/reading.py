"""The operator's commands and pages on a million jobs that have not been vacuumed."""

import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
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
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def slowest(works: Mapping[str, Callable[[], object]]) -> float:
    """The greatest median of three runs. What is quicker than that even at its first run is not repeated."""
    times = {name: seconds(work) for name, work in works.items()}
    worst = 0.0
    for name in sorted(times, key=times.__getitem__, reverse=True):
        if times[name] > worst:
            times[name] = statistics.median([times[name], seconds(works[name]), seconds(works[name])])
            worst = max(worst, times[name])
    print({name: round(took, 2) for name, took in times.items()}, file=sys.stderr)
    return worst


def run_command(env: dict[str, str], line: str) -> None:
    done = subprocess.run([*COMMAND, *line.split()], env=env, capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr  # 3 is a finding.


def slowest_page(env: dict[str, str], job: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [*COMMAND, "web", "--port", "0"], env=env, stdout=subprocess.PIPE, text=True
    ) as web:
        try:
            base = web.stdout.readline().split()[-1]
            middle = f"{datetime.now(UTC) - timedelta(minutes=25):%Y-%m-%dT%H:%M:%SZ}"

            def fetch(page: str) -> None:
                opener.open(base + page.replace("JOB", job).replace("MIDDLE", middle)).read()

            return slowest({page: partial(fetch, page) for page in PAGES})
        finally:
            web.terminate()


def fill(url: str, ends: tuple[int, int, int]) -> str:
    """Returns the job at the very back of the longest line."""
    with Database(url) as database:
        migrate(database)
        sql = Path(__file__).with_suffix(".sql").read_text()
        database.query(sql, dict(zip(("done", "ready", "dead"), ends, strict=True)), timeout=None)
        [(job,)] = database.query(
            "SELECT id::text FROM dramatiq.job WHERE state = 'ready' AND queue = 'q0' "
            "ORDER BY run_at DESC LIMIT 1"
        )
        database.query("CHECKPOINT", timeout=None)
        return job


def reading(servers: Servers) -> Figures:
    figures = {}
    with ExitStack() as stack:
        urls = [stack.enter_context(servers.scratch()).dsn for _ in SHAPES]
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # A fill keeps only one core busy.
            jobs = list(pool.map(fill, urls, SHAPES.values()))
        for shape, url, job in zip(SHAPES, urls, jobs, strict=True):
            env = os.environ | {"DATABASE_URL": url}
            commands = {line: partial(run_command, env, line.replace("JOB", job)) for line in COMMANDS}
            figures[f"mostly {shape}: slowest command, s"] = slowest(commands)
            figures[f"mostly {shape}: slowest page, s"] = slowest_page(env, job)
            if shape == "done":
                figures["mostly done: plan, s"] = seconds(partial(run_command, env, "plan"))
    return figures
