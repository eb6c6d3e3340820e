"""Erase a tenant that has jobs of every sort, while workers run its jobs and another's. Then take a dump.

The erased tenant's name and data are words that appear nowhere else, so any row that has either is a leak.
"""

import re
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import timedelta

import dramatiq

from mainline_jobs import Cancelled, actor, current_job, step
from mainline_jobs.local.programs import Account, find_programs
from mainline_jobs.store.reading import invariants
from mainline_jobs.worker import Worker
from tests.support import wait_until

NAME, DATA = "zorblax", "quuxfile"
OTHER, OTHER_DATA = "initech", "tpsreport"
DAY = timedelta(days=1)
JOBS_IN_A_ROUND = 100

# Each of these has the tenant's name or data before the erasure, which the trial checks.
FILLED = {
    *("queue", "attempt", "step", "step_failure", "signal", "called", "progress", "event"),
    *("stored_schedule", "rate_start", "circumstance", "ended_wait", "audit", "tenant_limit"),
}
# These have them only for a moment. test_erasure.py holds each still, and erases it.
FLEETING = {"changed_key", "postponed", "worker", "paused"}
# These have the name once a summary has been made. tests/insight/blame/test_summaries.py erases them.
SUMMARIES = {"summary", "long_wait", "removed_attempt"}
# These have only ids, counts, and what the app's code declares.
IMPERSONAL = {
    *("dependency", "duplicate", "changed_parent", "was_done", "audit_job", "limit_state", "must_roll_back"),
    *("declaration", "declared_queue", "route", "rate_rule", "schedule", "lapsed_schedule", "secret"),
    *("kind_name", "retention", "budget_override", "catalog_change", "trouble", "summarised"),
    *("erased_undone", "migration", "schema_state"),
}


def dump(url):
    """What `pg_dump` writes, by table. All that is outside a table's rows is under None."""
    program = find_programs(Account.for_server(), None) / "pg_dump"
    text = subprocess.run([program, url], check=True, capture_output=True, text=True).stdout
    rows = re.compile(r"^COPY dramatiq\.(\w+) [^\n]*\n(.*?)^\\\.$", re.M | re.S)
    return dict(rows.findall(text)) | {None: rows.sub("", text)}


def leaks(tables):
    """The first line with the tenant's name or data, in each table that has one."""
    found = {name: re.search(f"^.*({NAME}|{DATA}).*$", rows, re.M) for name, rows in tables.items()}
    return {name: match[0][:300] for name, match in found.items() if match}


class Shop:
    """The app. No worker serves its queue `idle`."""

    def __init__(self, broker):
        self.broker = broker
        self.running = threading.Semaphore(0)
        self.served = Counter()
        for queue, budget in {"work": 8, "slow": 8, "idle": 1}.items():
            broker.registry.add_queue(queue, budget)
        self._add(self.echo, store_results=True)
        broker.registry.add_limit("vendor", rate=(10**6, DAY), concurrency=8)
        self._add(self.metered, tenant_rate_limit=(10**6, DAY), limit="vendor")
        self._add(self.gathers, "idle", batch=(2, DAY))
        self._add(self.dies, max_retries=0, on_failure="notified")
        self._add(self.retries, min_backoff=DAY, max_backoff=DAY)
        self._add(self.waits, "idle")
        for function in (self.notified, self.saga, self.serve):
            self._add(function)
        for function in (self.spawns, self.finishes_anyway, self.compensates):
            self._add(function, "slow")

    def _add(self, function, queue="work", **options):
        self.broker.registry.add_kind(function.__name__, queue)
        setattr(self, function.__name__, actor(function, broker=self.broker, **options))

    def echo(self, data):
        return data

    def metered(self, data):
        self.broker.set_event(f"{data}:{current_job().id}", data)

    def dies(self, data):
        raise ValueError(data)

    def retries(self, data):
        raise ValueError(data)

    def waits(self, data):
        pass

    def gathers(self, items):
        pass

    def notified(self, message, result):
        pass

    def serve(self, number):
        self.served[number] += 1

    def saga(self, data):
        current_job().progress(1, 2, data)
        step.run(f"fetch {data}", lambda: data)
        with suppress(ValueError):
            step.run("fail", self.dies.fn, data)
        step.call("child", [self.echo.message(data)])
        step.wait_for("never")

    def _until_cancelled(self, each=lambda: None):
        self.running.release()
        while True:
            each()
            time.sleep(0.05)

    def spawns(self, data):
        try:
            self._until_cancelled(lambda: self.echo.send(data))
        finally:
            self.waits.send(data)
            self.broker.schedules.set(f"late {data}", self.waits.message(data), every=DAY)

    def finishes_anyway(self, data):
        with suppress(Cancelled):
            self._until_cancelled()
        return data

    def compensates(self, data):
        try:
            self._until_cancelled(lambda: step.run("turn", lambda: data))
        except Cancelled:
            step.run("undo", lambda: data)
            step.call("refund", [self.waits.message(data)])

    def round(self, tenant, data, number):
        """The messages for JOBS_IN_A_ROUND jobs, counting callbacks and children."""

        def several(count, kind, **options):
            return [kind.message_with_options(args=[data], tenant=tenant, **options) for _ in range(count)]

        key = f"{tenant} {number}"
        [dead], [scheduled] = several(1, self.dies), several(1, self.echo, delay=DAY)
        return [
            *(dead, scheduled),
            *several(30, self.echo),
            *several(3, self.echo, concurrency_key=key),
            *several(2, self.metered),
            *several(1, self.retries),
            *several(1, self.saga),
            dramatiq.pipeline([*several(1, self.echo), self.echo.message()], broker=self.broker).messages[0],
            *several(15, self.echo, delay=DAY),
            *several(10, self.echo, after=[dead, scheduled]),
            *several(20, self.waits),
            *several(2, self.echo, idempotency_key=key),
            *several(2, self.waits, unique_key=f"debounced {key}", debounce=DAY),
            *(self.gathers.message_with_options(args=[[data]], tenant=tenant) for _ in range(2)),
            *several(5, self.waits, concurrency_key=key),
            *several(3, self.waits, unique_key=key),
            *several(3, self.waits, priority=9),
        ]

    def fill(self, tenant, data, rounds):
        broker, database = self.broker, self.broker.database
        broker.enqueue_many(one for number in range(rounds) for one in self.round(tenant, data, number))

        def ids(condition):
            sql = f"SELECT id::text FROM dramatiq.job WHERE tenant = %s AND {condition}"
            return [id for (id,) in database.query(sql, [tenant])]

        # As its workers would, so that the number of jobs no longer changes.
        while len(ids("kind = 'gathers'")) > rounds:
            database.query("SELECT dramatiq.release_held('idle', '-infinity')")
        at_rest = """
            SELECT NOT EXISTS (SELECT FROM dramatiq.job WHERE queue = 'work' AND state = 'ready')
                AND NOT EXISTS (SELECT FROM dramatiq.queue WHERE state = 'consumed')
                AND (SELECT count(*) FROM dramatiq.step JOIN dramatiq.queue ON message_id = job
                    WHERE name = 'never' AND tenant = %s) = %s
        """
        while database.query(at_rest, [tenant, rounds]) != [(True,)]:
            time.sleep(0.02 + rounds / 2000)
        for id in ids("kind = 'saga'"):
            broker.signal(id, "unwanted", data)
        broker.control.cancel(*ids("priority = 9"))
        broker.control.pause(tenant=tenant)
        broker.control.resume(tenant=tenant)
        broker.control.set_tenant_limit(self.echo.queue_name, tenant, 1000)
        broker.set_event(f"paid {data}", data, tenant=tenant)
        for number in range(1 + rounds // 10):
            message = self.echo.message_with_options(args=[data], tenant=tenant)
            broker.schedules.set(f"digest {tenant} {number}", message, every=DAY)

    def start_running(self):
        """Jobs that are running when the erasure begins, each of which leaves something as it stops."""
        options = {"args": [DATA], "tenant": NAME, "time_limit": DAY}
        first = self.finishes_anyway.message_with_options(**options, on_success="notified")
        dramatiq.pipeline([first, self.waits.message()], broker=self.broker).run()
        self.spawns.send_with_options(**options)
        self.compensates.send_with_options(**options)
        message = self.echo.message_with_options(args=[DATA], tenant=NAME)
        self.broker.schedules.set(f"often {NAME}", message, every=timedelta(seconds=1))
        for _ in range(3):
            assert self.running.acquire(timeout=60)

    def keep_sending(self, stopped, sent):
        while not stopped.wait(0.005):
            sent.append(self.serve.send_with_options(args=[len(sent)], tenant=OTHER))


def run(broker, url, jobs):
    """Asserts all that an erasure promises, and returns some figures."""
    shop, database = Shop(broker), broker.database
    stopped, sent = threading.Event(), []
    with ExitStack() as stack:
        for _ in range(2):
            worker = Worker(broker, ["work", "slow"])
            worker.start()
            stack.callback(worker.stop, grace=0)
        shop.fill(OTHER, OTHER_DATA, 2)
        shop.fill(NAME, DATA, jobs // JOBS_IN_A_ROUND)
        shop.start_running()
        sender = threading.Thread(target=shop.keep_sending, args=(stopped, sent))
        sender.start()
        stack.callback(lambda: (stopped.set(), sender.join()))

        before = dump(url)
        unknown = before.keys() - {None} - FILLED - FLEETING - SUMMARIES - IMPERSONAL
        assert not unknown, (
            f"Can {unknown} hold a tenant's name or data? Say so here, and erase it if it can."
        )
        assert FILLED <= leaks(before).keys() <= FILLED | FLEETING | SUMMARIES, FILLED ^ leaks(before).keys()
        sql = "SELECT state, count(*) FROM dramatiq.job WHERE tenant = %s GROUP BY 1"
        states = dict(database.query(sql, [NAME]))
        assert len(states) == 8, states

        began, served = time.monotonic(), len(shop.served)
        erased = broker.control.erase(tenant=NAME)
        seconds, served = time.monotonic() - began, len(shop.served) - served
        after = dump(url)
        stopped.set()
        sender.join()
        wait_until(lambda: len(shop.served) == len(sent))
        [(longest_wait,)] = database.query(
            "SELECT max(started_at - sent_at) FROM dramatiq.job WHERE kind = 'serve'"
        )

    found = leaks(after) | leaks(dump(url))
    assert not found, found
    assert erased >= sum(states.values()) >= jobs, (erased, states)
    for table in FILLED:
        theirs = [sorted(re.findall(f"^.*{OTHER_DATA}.*$", one[table], re.M)) for one in (before, after)]
        assert theirs[0] == theirs[1], f"the other tenant's rows in {table} have changed"
    assert set(shop.served.values()) == {1}
    assert invariants.stuck(database) == []
    assert database.query("SELECT jobs, tenant FROM dramatiq.audit WHERE action = 'erase'") == [
        (erased, None)
    ]
    return {
        "jobs before": states,
        "jobs erased": erased,
        "seconds to erase": round(seconds, 1),
        "the other tenant's jobs run meanwhile": served,
        "their longest wait in seconds": round(longest_wait.total_seconds(), 2),
        "tables that had the tenant": f"{len(leaks(before))} of {len(after) - 1}",
    }
