import contextlib
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from dramatiq.middleware import Shutdown, SkipMessage, TimeLimitExceeded

from mainline_middleware.interrupt_delivery import Delivery
from mainline_middleware.programs import Programs
from tests.middleware.support import PATIENCE, App, spin, until

pytestmark = pytest.mark.dramatiq


def test_throws_and_retry_when_see_the_time_limit_as_itself(app):
    seen = []
    app.actor(spin, actor_name="a", time_limit=10, throws=TimeLimitExceeded, max_retries=5).send()
    app.actor(spin, actor_name="b", time_limit=10, retry_when=lambda _, error: seen.append(error)).send()
    app.settle(2)
    assert len(app.outcomes.dead) == 2
    assert [type(error) for error in seen] == [TimeLimitExceeded]
    assert str(seen[0]) == "It ran past its time limit of 10 ms."


def test_the_message_limit_beats_the_actor_limit_which_beats_the_default():
    app = App(time_limit=1)
    app.actor(time.sleep, actor_name="unlimited", time_limit=float("inf")).send(0.05)
    app.actor(spin, actor_name="default").send()
    app.actor(spin, actor_name="by_message", time_limit=10**15).send_with_options(time_limit=1)
    app.settle(3)
    app.stop()
    assert app.count(status="ok") == app.count(status="ok", kind="unlimited") == 1
    assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded] * 2


def test_a_short_limit_fires_while_a_long_one_is_pending(app):
    release = threading.Event()
    app.actor(lambda: release.wait(PATIENCE), actor_name="long").send()
    app.start(threads=2)
    until(app.active)
    app.actor(spin, time_limit=10).send()
    app.settle(1)
    release.set()
    assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded]


def test_a_job_blocked_in_c_is_overdue_until_it_ends(app):
    read, write = os.pipe()
    job = app.job(app.actor(lambda: os.read(read, 1), actor_name="blocked", time_limit=200))
    assert job.overdue() == 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(app.run, job)
        try:
            until(lambda: job.overdue() > 0.05 and job._interrupt)
            assert app.active() == 1
        finally:
            os.write(write, b"x")
        assert isinstance(running.exception(), TimeLimitExceeded)
    assert job.overdue() == 0
    os.close(read)
    os.close(write)


def test_an_interrupt_lands_only_in_the_body_of_its_own_job(app):
    """Two threads fire at jobs so short that most shots come as a job starts or ends."""

    @app.actor
    def work(steps):
        for _ in range(steps):
            pass

    def bystander(job, proceed):
        try:
            return proceed(job)
        finally:
            try:
                for _ in range(30):
                    pass
            except Shutdown:
                strays.append(job)

    def shoot():
        while not stop.is_set():
            target[0].shut_down()

    app.chain.add_layer(bystander)
    target, strays, stop, rng = [app.job(work, 0)], [], threading.Event(), random.Random(1)
    runs = interrupted = 0
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    deadline = time.monotonic() + PATIENCE
    with ThreadPoolExecutor() as pool:
        shooters = [pool.submit(shoot) for _ in range(2)]
        try:
            while (runs < 2000 or interrupted < 100) and time.monotonic() < deadline:
                job = target[0] = app.job(work, rng.randrange(1000))
                with contextlib.suppress(SkipMessage):
                    app.run(job)
                app.run(app.job(work, 10))  # Raises if a shot at the last job hits this one.
                runs += 1
                interrupted += job.ending == "interrupted"
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert [shooter.result() for shooter in shooters] == [None, None]
    assert strays == []
    assert interrupted > 0
    assert (app.count(status="snoozed"), app.count(), app.active()) == (interrupted, 2 * runs, 0)


def test_time_limits_work_in_a_forked_child(script):
    script("""
        import os
        from dramatiq.middleware import TimeLimitExceeded

        app = App()
        work = app.actor(spin, time_limit=10)

        def times_out():
            try:
                app.run(app.job(work))
            except TimeLimitExceeded:
                return True

        assert times_out()
        if (child := os.fork()) == 0:
            os._exit(0 if times_out() else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_greenlets_are_interrupted_waiting_or_holding_the_hub_and_their_neighbours_are_not(script):
    script(
        """
        import threading
        from dramatiq.middleware import TimeLimitExceeded

        app, release, jobs = App(), threading.Event(), []

        @app.actor
        def wait():
            jobs.append(current_job())
            return release.wait(PATIENCE)

        for _ in range(3):
            wait.send()
        app.start(threads=5)
        until(lambda: len(jobs) == 3)
        wait.send_with_options(time_limit=20)
        app.actor(spin, time_limit=20).send()
        app.settle(2)
        assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded] * 2
        jobs[0].cancel()
        jobs[1].shut_down()
        app.settle(4)
        release.set()
        app.settle(6)
        assert [job.ending for job in jobs[:3]] == ["cancelled", "interrupted", None]
        assert app.outcomes.results == [True, True]
        assert (app.count(status="error"), app.active()) == (2, 0)
        assert get(serve_metrics(0), "/healthz")[0] == 200
        app.stop()
        """,
        gevent=True,
    )


def test_a_program_that_starts_as_the_interrupt_comes_does_not_let_its_job_succeed(app, monkeypatch):
    """An interrupt first looks for the job's programs, which takes a while."""
    add, close = Programs.add, Programs.close
    closed, added = threading.Event(), threading.Event()

    def slow_add(programs, pid):
        assert closed.wait(PATIENCE)
        add(programs, pid)
        added.set()

    def slow_close(programs):
        close(programs)
        closed.set()
        assert added.wait(PATIENCE)
        time.sleep(0.1)

    monkeypatch.setattr(Programs, "add", slow_add)
    monkeypatch.setattr(Programs, "close", slow_close)
    app.actor(lambda: subprocess.run(["sleep", "60"]) and None, actor_name="starts", time_limit=300).send()
    app.settle(1)
    assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded]


def test_a_job_whose_program_is_killed_fails_even_if_its_interrupt_finds_no_good_moment(app, monkeypatch):
    monkeypatch.setattr(Delivery, "try_thread", lambda delivery, thread: None)
    app.actor(lambda: subprocess.run(["sleep", "60"]) and None, actor_name="waits", time_limit=500).send()
    app.settle(1)
    assert [type(error) for error in app.outcomes.errors] == [TimeLimitExceeded]


def test_a_job_starts_no_program_while_its_interrupt_waits_for_a_good_moment(app, monkeypatch):
    sent, started = threading.Event(), []
    monkeypatch.setattr(Delivery, "try_thread", lambda delivery, thread: sent.set())

    def starts_late():
        assert sent.wait(PATIENCE)
        started.append(subprocess.run(["true"]))

    app.actor(starts_late, time_limit=10).send()
    app.settle(1)
    assert ([type(error) for error in app.outcomes.errors], started) == ([TimeLimitExceeded], [])
