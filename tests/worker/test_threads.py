"""A queue's threads come and go with its work, and its budget holds all the while."""

import threading
from collections import Counter

import dramatiq
import pytest

from mainline_jobs.worker import threads
from mainline_jobs.worker.process import worker
from mainline_middleware import thread_pool
from tests.support import Gate, count_states, job_row, wait_for_state, wait_until


def job_threads(queue="work"):
    return sorted(one.name for one in threading.enumerate() if one.name.removeprefix(f"{queue}-").isdigit())


@pytest.fixture
def soon_idle(monkeypatch):
    monkeypatch.setattr(thread_pool, "IDLE", 0.1)


class Prepares(dramatiq.Middleware):
    def __init__(self):
        self.local, self.events = threading.local(), []

    def after_worker_thread_boot(self, broker, thread):
        self.local.resource = thread
        self.events.append("boot")


class CleansUp(Prepares):
    def before_worker_thread_shutdown(self, broker, thread):
        self.events.append("shutdown" if self.local.resource is thread else "another thread's")


def test_threads_start_for_work_and_end_when_idle(routed, start_worker, database, soon_idle):
    together = threading.Barrier(5, timeout=30)
    meet = routed("work", budget=2000, actor_name="meet")(lambda: together.wait() and None)
    start_worker()
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.worker"))
    assert job_threads() == []
    for done in (5, 10):
        for _ in range(5):
            meet.send()
        wait_until(lambda done=done: count_states(database) == {"done": done})
        wait_until(lambda: not job_threads())


def test_a_trickle_of_jobs_lets_a_bursts_threads_end(routed, start_worker, database, soon_idle):
    together = threading.Barrier(20, timeout=30)
    meet = routed("work", budget=20, actor_name="meet")(lambda: together.wait() and None)
    trickle = routed(actor_name="trickle")(lambda: trickle.send() and None)
    for _ in range(20):
        meet.send()
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 20})
    trickle.send()
    wait_until(lambda: count_states(database)["done"] > 50 and len(job_threads()) <= 3)


def test_every_thread_runs_its_jobs_between_its_own_boot_and_shutdown_hooks(
    broker, routed, start_worker, database, soon_idle, ran
):
    broker.add_middleware(hooks := CleansUp())
    together = threading.Barrier(3, timeout=30)

    @routed(budget=3)
    def meet():
        together.wait()
        ran.append((hooks.local.resource is threading.current_thread(), *job_threads()))

    start_worker()
    for done in (3, 6):
        for _ in range(3):
            meet.send()
        wait_until(lambda done=done: count_states(database) == {"done": done} and not job_threads())
    assert set(ran) == {(True, "work-1", "work-2", "work-3")}
    counts = Counter(hooks.events)
    assert counts.keys() == {"boot", "shutdown"}
    assert counts["shutdown"] == counts["boot"] >= 6


def test_a_thread_is_kept_if_no_shutdown_hook_would_undo_its_boot(
    broker, routed, start_worker, database, soon_idle
):
    broker.add_middleware(hooks := Prepares())
    job = routed(budget=1, actor_name="job")(lambda: None)
    start_worker()
    wait_until(lambda: hooks.events)
    wait_for_state(database, job.send_with_options(delay=300), "done")
    assert hooks.events.count("boot") == 1


def test_a_claim_does_not_wait_for_a_later_thread_that_is_slow_to_boot(
    broker, routed, start_worker, database, monkeypatch
):
    monkeypatch.setattr(threads, "_SLOW_BOOT", 0.05)
    booted, release = threading.Semaphore(1), Gate()

    class Slow(dramatiq.Middleware):
        def after_worker_thread_boot(self, broker, thread):
            booted.acquire(timeout=30)

    broker.add_middleware(Slow())
    long = routed(actor_name="long")(lambda: release.wait(30) and None)
    quick = routed(actor_name="quick")(lambda: None)
    start_worker()
    long.send()
    release.wait_for_jobs(1)
    second = quick.send()
    wait_until(lambda: (row := job_row(database, second))["state"] == "ready" and row["worker"])
    booted.release()
    wait_for_state(database, second, "done")
    release.set()


def test_a_queue_works_with_the_threads_that_the_system_allows(routed, start_worker, database, monkeypatch):
    start, release = threading.Thread.start, threading.Event()

    def start_two(thread):
        if thread.name == "work-3":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    job = routed(budget=5, actor_name="job")(lambda: release.wait(30) and None)
    for _ in range(5):
        job.send()
    start_worker()
    wait_until(lambda: count_states(database) == {"running": 2, "ready": 3})
    release.set()
    wait_until(lambda: count_states(database) == {"done": 5})


def test_a_job_that_starts_just_as_the_grace_ends_is_interrupted_too(
    routed, start_worker, database, monkeypatch, ran
):
    taken, interrupted, run = threading.Event(), threading.Event(), threads.Threads._run

    def run_late(self, claim):
        taken.set()
        interrupted.wait(30)
        run(self, claim)

    def wait_for_unwinding(condition, timeout, wait=worker.wait_until):
        if timeout:
            interrupted.set()
        wait(condition, timeout)

    monkeypatch.setattr(threads.Threads, "_run", run_late)
    monkeypatch.setattr(worker, "wait_until", wait_for_unwinding)
    routed(actor_name="job")(lambda: ran.append(None)).send()
    started = start_worker()
    assert taken.wait(30)
    assert started.stop(grace=0)
    assert (count_states(database), ran) == ({"ready": 1}, [])


def test_a_lowered_budget_holds_while_jobs_are_prefetched(broker, routed, start_worker, database):
    running, most = set(), []
    together = threading.Barrier(6, timeout=30)
    meet = routed(budget=6, actor_name="meet")(lambda: together.wait() and None)

    @routed()
    def brief(n):
        running.add(n)
        threading.Event().wait(0.0001)  # Lets the other threads in.
        most.append(len(running))
        running.remove(n)

    broker.enqueue_many([meet.message() for _ in range(6)])
    start_worker()
    wait_until(lambda: count_states(database) == {"done": 6})
    broker.control.set_budget("work", 2)
    wait_until(lambda: database.query("SELECT 1 FROM dramatiq.worker WHERE budget = 2"))
    broker.enqueue_many(brief.message(n) for n in range(1000))
    wait_until(lambda: count_states(database) == {"done": 1006})
    assert database.query("SELECT 1 FROM dramatiq.queue WHERE ahead")
    assert max(most) == 2
