"""The summaries behind the Timeline: whether they are complete, how fast they draw, and what they cost."""

import os
import re
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import loads
from benchmarks.compare import Figures
from benchmarks.harness import Servers, cpu_seconds
from benchmarks.reading import seconds
from benchmarks.run import run_on
from mainline_jobs.store import Database
from mainline_jobs.web.app import build
from tests.faults.support import pgbouncer

RATE = 5500
MINUTES = float(os.environ.get("HISTORY_MINUTES", "10"))
STARVED = re.compile(
    r"digest for tenant globex waited (19|2\d) s "
    r"while its threads were held by scan for tenant acme \((9\d|100)%\)"
)


def read_page(database: Database, path: str) -> str:
    response = build(database, None, None, "bench").test_client().get(path)
    assert response.status_code == 200, path
    return " ".join(re.sub(r"<svg.*?</svg>|<.*?>", "", response.text, flags=re.S).split())


def _starvation(servers: Servers, *, pooled: bool) -> Figures:
    """A steady stream, which a hog stops for 20 s early on. Every zoom must name the job that it starved."""
    name = "history behind PgBouncer" if pooled else "history"
    with run_on(servers) as run, ExitStack() as stack:
        url = stack.enter_context(pgbouncer(run.env["DATABASE_URL"])) if pooled else run.env["DATABASE_URL"]
        run.env |= {"DATABASE_URL": url, "MAINLINE_APP": "benchmarks.history_app"}
        database = stack.enter_context(Database(url))
        run.worker()
        run.release_to(1)
        sender = run.python(f"send_steadily({RATE}, {MINUTES * 60 + 15})")
        due = time.monotonic() + MINUTES * 60
        time.sleep(MINUTES * 7)
        assert run.python("starve(20)").wait() == 0
        time.sleep(max(due - time.monotonic(), 22))

        # While the stream still runs.
        ready = run.value("SELECT date_part('epoch', min(ready_at)) FROM dramatiq.job WHERE kind = 'digest'")
        paths = [
            "/",
            "/timeline",
            *(f"/timeline?span={span}" for span in (900, 3600, 21_600, 86_400, 604_800)),
        ]
        zooms = ((60, 40), (10, 15), (1, 1), (1, 19))
        paths += [f"/timeline?span={span}&until={min(ready + end, time.time() - 1)}" for span, end in zooms]
        right, slowest = 0, 0.0
        for path in paths:
            began, page = time.perf_counter(), read_page(database, path)
            slowest = max(slowest, time.perf_counter() - began)
            right += bool(STARVED.search(page))
            print(name, path, re.findall(r"digest for [^.]*? while [^.]*", page)[:1] or page, file=sys.stderr)
        assert sender.wait() == 0
        while run.draining():
            pass
        time.sleep(10)  # For the last summaries.
        [(done, took)] = run.database.query(
            "SELECT count(*), date_part('epoch', max(mtime) - min(mtime)) FROM dramatiq.queue", timeout=300
        )
        counted = run.value("SELECT sum(done) FROM dramatiq.summary WHERE width = 1800")
        return {
            f"{name}: jobs/s": done / took,
            f"{name}: minutes": took / 60,
            f"{name}: % of pages that name the victim and the hog": 100 * right / len(paths),
            f"{name}: slowest page, s": slowest,
            f"{name}: jobs missing from the summaries": done - counted,
        }


def history(servers: Servers) -> Figures:
    return _starvation(servers, pooled=False)


def history_pooled(servers: Servers) -> Figures:
    return _starvation(servers, pooled=True)


def history_week(servers: Servers) -> Figures:
    """The worst case: every kind is busy, and several of its tenants miss the target, in every period."""
    fill = Path(__file__).with_suffix(".sql").read_text()
    size = "SELECT pg_total_relation_size('dramatiq.summary') + pg_total_relation_size('dramatiq.long_wait')"
    with run_on(servers) as run:
        run.database.query(fill, {"queues": 1, "kinds": 1, "narrowest": 1, "days": 35}, timeout=None)
        figures = {"summaries of one kind, at most: MiB": run.value(size) / 2**20}
    with run_on(servers) as run:
        # The narrower summaries, which a week is not drawn from, would only make the filling slow.
        run.database.query(fill, {"queues": 30, "kinds": 3, "narrowest": 1800, "days": 7}, timeout=None)
        run.database.query("ANALYZE", timeout=None)
        week = "/timeline?span=604800"
        assert read_page(run.database, week).count("missed its max_wait") == 30
        client = build(run.database, None, None, "bench").test_client()
        took = statistics.median(seconds(lambda: client.get(week)) for _ in range(3))
        return figures | {"a week of 30 queues and 90 kinds: s": took}


def history_cost(servers: Servers) -> Figures:
    """The database's CPU time for summarising a drained backlog, and the drain rate with and without."""
    plain, figures = "each(250_000)", {}
    for name, jobs in {"plain": plain, "1,000 tenants": "each(40_000, tenant=lambda n: n % 1000)"}.items():
        with run_on(servers) as run, run.database.connect() as connection:
            loads.prepared(run, jobs)
            # The worker skips its turns while this is held.
            connection.query("SELECT pg_advisory_lock(hashtext('dramatiq.summaries'), 0)")
            figures[f"{name}, not summarised: jobs/s"] = loads.attempts_a_second(run)
            [(backend,)] = connection.query("SELECT pg_backend_pid()")
            before = cpu_seconds(backend)
            connection.query("SELECT dramatiq.summarise_until(date_trunc('second', now()))", timeout=None)
            took = cpu_seconds(backend) - before
            count = run.value("SELECT sum(done) FROM dramatiq.summary WHERE width = 1")
            figures[f"{name}: CPU to summarise a job, µs"] = took / count * 1e6
    return figures | {"plain, summarised: jobs/s": loads.drain(servers, plain)}
