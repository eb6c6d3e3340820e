import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from dramatiq.middleware import CurrentMessage, SkipMessage, TimeLimitExceeded

from mainline_middleware import Panic, Snooze, current_job
from tests.middleware.support import PATIENCE, unique, until
from tests.support import reach_time_limit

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


def test_two_queues_share_an_object_that_belongs_to_a_loop(app):
    client = asyncio.Queue()

    async def use():
        asyncio.get_running_loop().call_soon(client.put_nowait, current_job().queue)
        return await client.get()

    for queue in (app.queue, unique()):
        assert app.run(app.job(app.actor(use, actor_name=queue, queue_name=queue))) == queue


def test_one_queues_calls_in_threads_do_not_starve_anothers(app):
    release = threading.Event()

    @app.actor
    async def flood():
        return await asyncio.gather(*(asyncio.to_thread(release.wait, PATIENCE) for _ in range(40)))

    @app.actor(queue_name=unique())
    async def other():
        await asyncio.to_thread(release.set)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(app.run, app.job(flood))
        until(lambda: any(thread.name.startswith(app.queue) for thread in threading.enumerate()))
        app.run(app.job(other))
        assert first.result() == [True] * 40


@pytest.mark.parametrize("gevent", [False, True])
def test_a_job_that_blocks_the_loop_is_logged_once(script, gevent):
    done = script(
        """
        import asyncio, logging, time

        app, logged = App(), []
        logging.getLogger("mainline_middleware.loop").addFilter(lambda record: not logged.append(record))

        async def compute():
            while not logged:
                time.sleep(0.01)

        @app.actor
        async def blocker():
            await asyncio.create_task(compute())

        @app.actor
        async def neighbour():
            await asyncio.sleep(0.2)
            return "unharmed"

        neighbour.send(), blocker.send()
        app.start(threads=2)
        app.settle(2)
        app.stop()
        assert set(app.outcomes.results) == {None, "unharmed"}
        """,
        gevent=gevent,
    )
    [line] = [line for line in done.stderr.splitlines() if "blocked the event loop" in line]
    assert "kind=blocker" in line
    assert "at <string>:" in line
    assert "--processes" in line


def test_an_interrupted_job_keeps_its_thread_until_its_coroutine_has_ended(app):
    cleaning, release = threading.Event(), threading.Event()

    @app.actor
    async def work():
        try:
            reach_time_limit()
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
