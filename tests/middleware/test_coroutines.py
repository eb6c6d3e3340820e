import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from dramatiq.middleware import CurrentMessage, SkipMessage, TimeLimitExceeded

from mainline_middleware import Panic, Snooze, current_job
from tests.middleware.support import PATIENCE, unique, until

pytestmark = pytest.mark.dramatiq


def test_a_coroutine_sees_its_job_and_its_message(app):
    @app.actor
    async def work():
        await asyncio.sleep(0)
        return current_job().id, CurrentMessage.get_current_message().message_id

    message = work.send()
    app.settle(1)
    assert app.outcomes.results == [(message.message_id,) * 2]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (TimeoutError(), TimeoutError),
        (SystemExit(3), Panic),
        (KeyboardInterrupt(), Panic),
        (asyncio.CancelledError(), Panic),
    ],
)
def test_whatever_a_coroutine_raises_is_a_failure_and_its_loop_goes_on(app, raised, seen):
    @app.actor
    async def work(fail):
        if fail:
            raise raised
        return "alive"

    with pytest.raises(seen):
        app.run(app.job(work, True))
    assert app.run(app.job(work, False)) == "alive"
    assert app.count(status="error") == 1


def test_an_exit_in_a_subtask_does_not_stop_the_loop(app):
    async def leave():
        sys.exit()

    @app.actor
    async def work():
        await asyncio.create_task(leave())

    for _ in range(2):
        with pytest.raises(Panic):
            app.run(app.job(work))


def test_a_coroutine_can_snooze(app):
    @app.actor
    async def work():
        raise Snooze(timedelta(seconds=1))

    with pytest.raises(SkipMessage):
        app.run(job := app.job(work))
    assert (job.ending, job.snooze) == ("snoozed", timedelta(seconds=1))


def test_a_blocked_loop_holds_up_no_other_queue(app):
    blocked, release = threading.Event(), threading.Event()

    @app.actor
    async def block():
        blocked.set()
        return release.wait(PATIENCE)

    @app.actor(queue_name=unique())
    async def unblock():
        release.set()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(app.run, app.job(block))
        assert blocked.wait(PATIENCE)
        app.run(app.job(unblock))
        assert first.result() is True


def test_an_interrupted_job_keeps_its_thread_until_its_coroutine_has_ended(app):
    cleaning, release = threading.Event(), threading.Event()

    @app.actor(time_limit=200)
    async def work():
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cleaning.set()
            await asyncio.to_thread(release.wait, PATIENCE)

    job = app.job(work)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(app.run, job)
        assert cleaning.wait(PATIENCE)
        until(lambda: job.overdue() > 0.05)
        assert (running.done(), app.active()) == (False, 1)
        release.set()
        assert isinstance(running.exception(), TimeLimitExceeded)


def test_a_coroutine_cancelled_before_it_starts_never_runs(app):
    calls = []

    @app.actor
    async def work():
        calls.append(1)

    job = app.job(work)
    job.cancel()
    with pytest.raises(SkipMessage):
        app.run(job)
    assert (job.ending, calls) == ("cancelled", [])


def test_a_direct_call_gives_plain_code_the_result_and_a_coroutine_an_awaitable(app):
    @app.actor
    async def double(fn):
        return 2 * fn

    @app.actor
    async def outer():
        return await double(4)

    assert double(fn=2) == 4
    assert app.run(app.job(outer)) == 8
    assert app.count() == 1


def test_a_time_limit_reaches_a_coroutine_that_the_job_called_directly(app):
    @app.actor
    async def sleep():
        await asyncio.sleep(2 * PATIENCE)

    with pytest.raises(TimeLimitExceeded):
        app.run(app.job(app.actor(lambda: sleep(), actor_name="outer", time_limit=50)))


def test_two_queues_run_coroutines_under_gevent(script):
    script(
        """
        import asyncio, sys
        from dramatiq.middleware import TimeLimitExceeded

        app, arrived = App(), set()

        async def meet():
            arrived.add(current_job().queue)
            while len(arrived) < 2:
                await asyncio.sleep(0.001)
            return await asyncio.to_thread(lambda: current_job().kind)

        async def leave():
            sys.exit()

        async def hang():
            await asyncio.sleep(PATIENCE)

        app.actor(meet, actor_name="a").send()
        app.actor(meet, actor_name="b", queue_name=unique()).send()
        app.actor(leave).send()
        app.actor(hang, time_limit=20).send()
        app.start(threads=4)
        app.settle(4)
        app.stop()
        assert sorted(app.outcomes.results) == ["a", "b"], app.outcomes.errors
        assert {type(error) for error in app.outcomes.errors} == {Panic, TimeLimitExceeded}
        """,
        gevent=True,
    )
