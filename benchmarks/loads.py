"""Jobs that use a feature, against plain ones: their rate, and what an open transaction adds to it."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.compare import Figures
from benchmarks.harness import Servers
from benchmarks.run import Run, run_on

APP = "benchmarks.loads_app"
# Each as the jobs to send, in the app's terms, and the queue's options.
LOADS: dict[str, tuple[str, dict[str, object]]] = {
    "plain": ("each(120_000)", {}),
    "stored result": ("(answer.message(n) for n in range(50_000))", {}),
    "pipeline steps": ("pipelines(40_000)", {}),
    "children, each of its own parent": ("pairs(40_000)", {}),
    "children of one parent": ("siblings(40_000)", {}),
    "distinct concurrency keys": ("each(25_000, concurrency_key=str)", {}),
    "100 concurrency keys": ("each(25_000, concurrency_key=lambda n: random.randrange(100))", {}),
    "unique keys": ("each(25_000, unique_key=str)", {}),
    "fleet limit": ("each(25_000)", {"fleet_limit": 10}),
    "tenant limit": ("each(25_000, tenant=lambda n: n % 100)", {"tenant_limit": 3}),
    "raising Retry once": ("(retrying.message(n) for n in range(20_000))", {}),
    "failing once": ("(flaky.message(n) for n in range(20_000))", {}),
    "mixed": ("mixed(40_000)", {}),
}


def prepared(run: Run, jobs: str, queue: dict[str, object] | None = None, kinds: int = 0) -> None:
    """Pause the queue and send its backlog."""
    run.env |= {"MAINLINE_APP": APP, "QUEUE": json.dumps(queue or {}), "KINDS": str(kinds)}
    run.pause()
    assert run.python(f"broker.enqueue_many({jobs})").wait() == 0
    run.database.query("ANALYZE; CHECKPOINT", timeout=300)


def attempts_a_second(run: Run, draining: Callable[[], bool] | None = None) -> float:
    run.worker("bench")
    run.release_to(1)
    while (draining or run.draining)():
        pass
    return run.value(
        "SELECT count(*) / date_part('epoch', max(ended_at) - min(started_at)) FROM dramatiq.history"
    )


def drain(servers: Servers, jobs: str, queue: dict[str, object] | None = None, kinds: int = 0) -> float:
    with run_on(servers) as run:
        prepared(run, jobs, queue, kinds)
        return attempts_a_second(run)


def loads(servers: Servers) -> Figures:
    rates = {name: drain(servers, *load) for name, load in LOADS.items()}
    figures = {f"{name}: attempts/s": rate for name, rate in rates.items()}
    return figures | {
        f"{name}: % of plain": 100 * rate / rates["plain"] for name, rate in list(rates.items())[1:]
    }


def urgent(servers: Servers) -> Figures:
    """An urgent job's wait, when it is sent just after a backlog that workers must check or release."""
    backlogs = {
        "100,000 distinct keys": "each(100_000, concurrency_key=str, priority=lambda n: 10)",
        "30,000 children": "siblings(30_000, priority=lambda n: 10)",
    }
    terms = ("concurrency_key='urgent'", "after=[parent]")
    figures = {}
    for (name, jobs), term in zip(backlogs.items(), terms, strict=True):
        with run_on(servers) as run:
            prepared(run, "[]")
            run.worker("bench")
            run.release_to(1)
            backlog = f"parent = noop.send(0)\nbroker.enqueue_many({jobs})"
            assert run.python(f"{backlog}\nanswer.send_with_options(args=[0], {term})").wait() == 0
            while not run.value("SELECT count(*) FROM dramatiq.job WHERE kind = 'answer' AND state = 'done'"):
                time.sleep(0.2)
            figures[f"urgent job behind {name}: wait, ms"] = run.waits_ms("kind = 'answer'")[0]
    return figures


def bloat(servers: Servers) -> Figures:
    """The buffers that the database touches for 12,000 jobs, with an idle transaction open and without.

    The jobs come as a stream, 20 at a time, so that every scan is repeated as the dead entries pile up.
    """
    streams: dict[str, tuple[str, dict[str, object]]] = {
        "plain": ("each(12_000)", {}),
        "fleet limit": ("each(12_000)", {"fleet_limit": 10}),
        "tenant limit": ("each(12_000, tenant=lambda n: n % 5)", {"tenant_limit": 3}),
        "delayed": ("each(12_000, delay=lambda n: 20)", {}),
        "distinct keys": ("each(12_000, concurrency_key=str)", {}),
        "100 keys": ("each(12_000, concurrency_key=lambda n: n % 100)", {}),
        "after": ("pairs(12_000)", {}),
    }
    return {
        f"open transaction, {name}: times the buffers": _buffers(servers, *stream, True)
        / _buffers(servers, *stream, False)
        for name, stream in streams.items()
    }


def _buffers(servers: Servers, jobs: str, queue: dict[str, object], transaction: bool) -> float:
    read = "SELECT blks_hit + blks_read FROM pg_stat_database WHERE datname = current_database()"
    with run_on(servers) as run, ExitStack() as stack:
        prepared(run, "[]", queue)
        if transaction:
            stack.enter_context(run.database.connect()).query("BEGIN; SELECT pg_current_xact_id()")
        before = run.value(read)
        worker = run.worker("bench")
        run.release_to(1)
        run.python(
            f"import itertools\njobs = {jobs}\n"
            "while batch := list(itertools.islice(jobs, 20)):\n"
            "    broker.enqueue_many(batch)\n"
            "    time.sleep(0.005)"
        ).wait()
        while run.draining():
            pass
        worker.terminate()
        worker.wait()
        time.sleep(0.5)  # A backend reports its counts as it ends.
        return run.value(read) - before
