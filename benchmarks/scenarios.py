"""Mainline Jobs alone, under the loads that a no-op race does not show. Times come from its job history."""

import statistics
import time
from types import SimpleNamespace

from benchmarks.async_jobs import async_drain, idle_threads, in_flight
from benchmarks.catalog import connections, schedules, wide
from benchmarks.compare import Figures
from benchmarks.cost import cost
from benchmarks.harness import Servers, percentile, rss_mib
from benchmarks.history import history, history_cost, history_pooled, history_week
from benchmarks.limits import limit_waiters, token_limit
from benchmarks.loads import bloat, loads, urgent
from benchmarks.merging import merging
from benchmarks.reading import reading
from benchmarks.run import run_on
from benchmarks.sending import terms
from benchmarks.sharing import crowds, newcomer, shares
from benchmarks.steps import long_jobs, sleepers, steps
from benchmarks.supervisor import processes, supervised
from benchmarks.upgrade import upgrade
from mainline_jobs.model import Outcome
from mainline_jobs.routing import Queue
from mainline_jobs.store import claims, workers
from mainline_jobs.worker.claiming.planner import Planner

MILLION = 1_000_000
# As much of a kind as a planner reads.
NAP = SimpleNamespace(name="nap", priority=0, rates=[], actor=SimpleNamespace(queue_name="bench"))


def busy(servers: Servers) -> Figures:
    """How much of the budget jobs of 50 ms keep busy, leaving out the first and last second."""
    figures = {}
    for name, budget, options in (("10 threads", 10, ()), ("500 greenlets", 500, ("--gevent",))):
        with run_on(servers) as run:
            run.fill(count := budget * 20 * 8, "nap")
            run.worker("bench", *options, budget=budget)
            while run.draining():
                pass
            rate = run.rate(count // 8, count * 6 // 8)
            figures[f"50 ms jobs, {name}: % of the ideal rate"] = rate * 0.05 / budget * 100
            running = run.value("SELECT avg(date_part('epoch', mtime - started_at)) FROM dramatiq.queue")
            figures[f"50 ms jobs, {name}: % of the budget busy"] = rate * running / budget * 100
    return figures


def million(servers: Servers) -> Figures:
    with run_on(servers) as run:
        small = run.fill(10_000)
    with run_on(servers) as run:
        large = run.fill(MILLION)
        worker = run.worker("bench")
        memory = []
        while run.draining():
            memory.append(rss_mib(worker.pid))
        first, last = run.rate(0, MILLION // 10), run.rate(MILLION * 9 // 10)
        return {
            "bulk send of 10,000: peak RSS MiB": small,
            "bulk send of 1,000,000: peak RSS MiB": large,
            "drain of 1,000,000: jobs/s": run.rate(),
            "drain of 1,000,000: first tenth, jobs/s": first,
            "drain of 1,000,000: last tenth, jobs/s": last,
            "drain of 1,000,000: RSS MiB after a tenth": memory[len(memory) // 10],
            "drain of 1,000,000: RSS MiB at the end": memory[-1],
        }


def backlog(servers: Servers) -> Figures:
    """A round trip that finishes ten jobs and claims ten, and a busy worker's memory, by the jobs waiting."""
    figures = {}
    for count in (10_000, MILLION):
        with run_on(servers) as run:
            run.fill(count, "nap")
            with run.database.connect() as connection:
                me = workers.Identity("bench")
                epoch = workers.enter(connection, me, epoch=0, budget=10, routes={})
                times, done = [], []
                planner = Planner(Queue("bench", 10), {"nap": NAP})
                for _ in range(300):
                    began = time.perf_counter()
                    request = planner.request(claims.Request(me.id, epoch, "bench", 10), (), 10, began)
                    rows, report = claims.trip(connection, request, done)
                    planner.learn(request, rows, report, time.perf_counter())
                    times.append(time.perf_counter() - began)
                    done = [Outcome(row.id, report["claim"], "done", began, began) for row in rows]
                workers.leave(connection, me)
            worker = run.worker("bench")
            time.sleep(5)
            figures[f"{count:,} waiting: a claim, ms"] = statistics.median(times) * 1000
            figures[f"{count:,} waiting: worker RSS MiB"] = rss_mib(worker.pid)
    return figures


def fleet(servers: Servers) -> Figures:
    figures = {}
    for count in (1, 2, 4):
        with run_on(servers) as run:
            run.fill(120_000)
            run.pause()
            for _ in range(count):
                run.worker("bench")
            run.release_to(count)
            while run.draining():
                pass
            figures[f"workers: {count}, jobs/s"] = run.rate()
    return figures


def neighbour(servers: Servers) -> Figures:
    """A short job's wait in its own queue, while another queue drains flat out."""
    figures = {}
    for name, groups in (("separate workers", [["bench"], ["cron"]]), ("one worker", [["bench", "cron"]])):
        with run_on(servers) as run:
            run.fill(250_000)
            run.pause()
            for queues in groups:
                run.worker(*queues)
            run.release_to(2)
            run.python("for n in range(10_000): tick.send(n); time.sleep(0.03)")
            while run.draining():
                pass
            waits = run.waits_ms(
                "kind = 'tick' AND sent_at < (SELECT max(mtime) FROM dramatiq.queue WHERE kind = 'noop')"
            )
            figures[f"cron's wait, {name}: p50 ms"] = percentile(waits, 0.5)
            figures[f"cron's wait, {name}: p95 ms"] = percentile(waits, 0.95)
    return figures


def transaction(servers: Servers) -> Figures:
    """A transaction stays open for five minutes, so nothing is vacuumed, under 2,000 jobs a second."""
    with run_on(servers) as run, run.database.connect() as held:
        held.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        worker = run.worker("bench")
        run.python(
            "began = time.monotonic()\n"
            "for step in range(30_000):\n"
            "    time.sleep(max(began + step / 100 - time.monotonic(), 0))\n"
            "    broker.enqueue_many([noop.message(n) for n in range(20)])"
        ).wait()
        while run.draining():
            pass
        figures = {}
        for name, condition in (
            ("first", "sent_at < (SELECT min(sent_at) + '30 s'"),
            ("last", "sent_at > (SELECT max(sent_at) - interval '30 s'"),
        ):
            waits = run.waits_ms(f"{condition} FROM dramatiq.queue)")
            figures[f"open transaction, {name} 30 s: wait p50 ms"] = percentile(waits, 0.5)
            figures[f"open transaction, {name} 30 s: wait p99 ms"] = percentile(waits, 0.99)
        run.pause()
        run.fill(100_000)
        assert worker.poll() is None
        run.release_to(1)
        while run.draining():
            pass
        return figures | {"open transaction, after five minutes: jobs/s": run.rate(600_000)}


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        busy,
        million,
        backlog,
        fleet,
        neighbour,
        supervised,
        processes,
        transaction,
        terms,
        loads,
        merging,
        urgent,
        bloat,
        newcomer,
        shares,
        crowds,
        limit_waiters,
        token_limit,
        reading,
        history,
        history_pooled,
        history_week,
        history_cost,
        upgrade,
        async_drain,
        in_flight,
        idle_threads,
        steps,
        long_jobs,
        sleepers,
        wide,
        connections,
        schedules,
        cost,
    )
}
