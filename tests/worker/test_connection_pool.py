import threading
from math import inf
from time import perf_counter
from types import SimpleNamespace

import pytest

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.worker import connection_pool
from mainline_jobs.worker.connection_pool import MAX_CONNECTIONS, ConnectionPool
from tests.support import wait_until


class Server:
    """Stands in for the database. It has room for `limit` connections."""

    def __init__(self):
        self.limit, self.refusals, self.open = inf, 0, set()

    def connect(self):
        if len(self.open) >= self.limit:
            self.refusals += 1
            raise DatabaseUnavailable("too many connections")
        self.open.add(key := object())
        return SimpleNamespace(reusable=True, session=None, close=lambda: self.open.discard(key))


class Task:
    is_upkeep = False

    def __init__(self, pool, *, blocks=False, failing=False):
        self.failing, self.runs, self.may_end = failing, 0, threading.Event()
        self.pauses = []
        if not blocks:
            self.may_end.set()
        pool.schedule(self, 0.0)

    def run(self, connect):
        connect()
        self.runs += 1
        self.may_end.wait(30)
        return inf

    def after_runs(self):
        self.pauses.append(self.runs)


class Duty:
    """All of them come due at the same moments."""

    is_upkeep, failing = True, False

    def run(self, connect):
        return (perf_counter() // 0.02 + 1) * 0.02

    def after_runs(self):
        pass


def release(tasks):
    for task in tasks:
        task.may_end.set()


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def pool(server, monkeypatch):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.05)
    pool = ConnectionPool(server)
    pool.open()
    yield pool
    pool.close()
    wait_until(lambda: not server.open)


def test_the_pool_grows_behind_stuck_tasks_up_to_its_limit_and_shrinks_again(pool, server):
    stuck = [Task(pool, blocks=True) for _ in range(2 * MAX_CONNECTIONS)]
    wait_until(lambda: sum(task.runs for task in stuck) == MAX_CONNECTIONS)
    assert (len(server.open), pool._next_growth()) == (MAX_CONNECTIONS, inf)
    release(stuck)
    wait_until(lambda: all(task.runs for task in stuck) and len(server.open) == 1)


def test_upkeep_alone_keeps_no_further_connection_open(pool, server):
    stuck, other = Task(pool, blocks=True), Task(pool)
    wait_until(lambda: other.runs)
    release([stuck])
    for _ in range(2):
        pool.schedule(Duty(), 0.0)
    wait_until(lambda: len(server.open) == 1)


def test_tasks_that_keep_failing_leave_connections_for_the_others(pool):
    stuck = [Task(pool, blocks=True, failing=True) for _ in range(2 * MAX_CONNECTIONS)]
    healthy = Task(pool)
    wait_until(lambda: healthy.runs)
    release(stuck)
    wait_until(lambda: all(task.runs for task in stuck))


def test_a_pool_that_is_refused_a_connection_makes_its_tasks_wait_and_not_fail(pool, server):
    server.limit = 1
    first = Task(pool, blocks=True)
    wait_until(lambda: first.runs)
    second = Task(pool)
    wait_until(lambda: server.refusals)
    release([first])
    wait_until(lambda: second.runs)
    assert pool.error is None


def test_a_task_that_is_scheduled_while_it_runs_runs_again_afterwards(pool):
    task = Task(pool, blocks=True)
    wait_until(lambda: task.runs)
    pool.schedule(task, 0.0)
    later = Task(pool)
    wait_until(lambda: later.runs)
    assert task.runs == 1
    release([task])
    wait_until(lambda: task.runs == 2)


def test_a_task_is_told_when_no_further_run_follows_at_once(pool):
    task = Task(pool, blocks=True)
    wait_until(lambda: task.runs)
    pool.schedule(task, perf_counter())
    release([task])
    wait_until(lambda: task.pauses)
    assert task.pauses == [2]


def test_a_task_is_told_when_its_next_run_must_wait_for_a_connection(pool, server):
    server.limit = 1
    task = Task(pool, blocks=True)
    wait_until(lambda: task.runs)
    rival = Task(pool, blocks=True)
    pool.schedule(task, perf_counter())
    release([task])
    wait_until(lambda: task.pauses and rival.runs)
    assert task.pauses == [1]
    release([rival])
    wait_until(lambda: task.pauses == [1, 2])
